# For `find_package(opsmith)`. It defines opsmith::opsmith, wherever the installation has been moved to.
include(CMakeFindDependencyMacro)
find_dependency(CUDAToolkit 13)

if(NOT TARGET opsmith::opsmith)
  get_filename_component(opsmith_PREFIX "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(opsmith::opsmith SHARED IMPORTED)
  set_target_properties(opsmith::opsmith PROPERTIES
    IMPORTED_LOCATION "${opsmith_PREFIX}/lib/libopsmith.so"
    IMPORTED_SONAME libopsmith.so
    INTERFACE_INCLUDE_DIRECTORIES "${opsmith_PREFIX}/include"
    INTERFACE_COMPILE_FEATURES cxx_std_20
    # The dispatcher reads a kernel's launch errors from the shared runtime. Without the option, a program
    # that never calls it would drop it, and the library would have to find it unaided.
    INTERFACE_LINK_OPTIONS "LINKER:--no-as-needed"
    INTERFACE_LINK_LIBRARIES CUDA::cudart)
  if(CMAKE_CUDA_COMPILER_LOADED)
    set_property(TARGET opsmith::opsmith APPEND PROPERTY INTERFACE_COMPILE_FEATURES cuda_std_20)
  endif()
endif()
