# Headers come from Python packages (`make deps` installs them), or from wherever an OPSMITH_*_INCLUDE says.
if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.11 COMPONENTS Interpreter)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
                  OUTPUT_VARIABLE python_path)
endif()

function(opsmith_find_header variable header folder package)
  # A build in an isolated environment leaves a path that is gone by the next one.
  if(${variable} AND NOT EXISTS ${${variable}}/${header})
    unset(${variable} CACHE)
  endif()
  list(TRANSFORM python_path APPEND /${folder} OUTPUT_VARIABLE hints)
  find_path(${variable} ${header} HINTS ${hints} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  if(NOT ${variable})
    message(FATAL_ERROR "${header} was not found: run `make deps`, pip install ${package}, or set ${variable}")
  endif()
endfunction()

opsmith_find_header(OPSMITH_CUTLASS_INCLUDE cute/layout.hpp cutlass_library/source/include nvidia-cutlass)
opsmith_find_header(OPSMITH_CUDNN_INCLUDE cudnn.h nvidia/cudnn/include nvidia-cudnn-cu13)
opsmith_find_header(OPSMITH_CUDNN_FRONTEND_INCLUDE cudnn_frontend.h include nvidia-cudnn-frontend)
opsmith_find_header(OPSMITH_JSON_INCLUDE nlohmann/json.hpp include/cudnn_frontend/thirdparty nvidia-cudnn-frontend)
if(OPSMITH_PYTHON)
  opsmith_find_header(OPSMITH_DLPACK_INCLUDE dlpack/dlpack.h tvm_ffi/include apache-tvm-ffi)
endif()

# The runtime is the only CUDA library that is linked, and it loads without a driver.
find_library(OPSMITH_CUDART NAMES libcudart.so.13 HINTS ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT} PATH_SUFFIXES lib64 lib REQUIRED)
add_library(opsmith_cudart INTERFACE)
target_link_libraries(opsmith_cudart INTERFACE ${OPSMITH_CUDART})
target_include_directories(opsmith_cudart SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
