# Enables CUDA with the system's CUDA 13 toolkit, or else with the one in NVIDIA's Python packages.
function(opsmith_is_cuda_13 accepted nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release 13\\.")
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  list(TRANSFORM python_path APPEND /nvidia/cu13 OUTPUT_VARIABLE packaged_toolkits)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda ${packaged_toolkits}
               PATH_SUFFIXES bin VALIDATOR opsmith_is_cuda_13)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "nvcc 13 was not found: run `make deps`, or set CUDA_HOME to a CUDA 13 toolkit")
  endif()
endif()

# CMake tries nvcc by linking a program. nvcc looks for its libraries in lib64, but the packages have only lib.
get_filename_component(toolkit_libraries "${CMAKE_CUDA_COMPILER}/../../lib" ABSOLUTE)
if(EXISTS ${toolkit_libraries}/libcudart.so.13 AND NOT EXISTS ${toolkit_libraries}64)
  string(JOIN : library_path ${toolkit_libraries} $ENV{LIBRARY_PATH})
  set(ENV{LIBRARY_PATH} ${library_path})
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF) # set for each file
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)

# The runtime is the only CUDA library that is linked, and it loads without a driver.
find_library(OPSMITH_CUDART NAMES libcudart.so.13 HINTS ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT} PATH_SUFFIXES lib64 lib REQUIRED)
add_library(opsmith_cudart INTERFACE)
target_link_libraries(opsmith_cudart INTERFACE ${OPSMITH_CUDART})
target_include_directories(opsmith_cudart SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
