# In a wheel the prefix is the package's folder.
install(TARGETS opsmith LIBRARY DESTINATION lib)
install(DIRECTORY include/opsmith DESTINATION include)

if(OPSMITH_PYTHON)
  set_target_properties(opsmith PROPERTIES INSTALL_RPATH "$ORIGIN/../../nvidia/cu13/lib")
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../nvidia/cu13/lib")
  install(TARGETS _core LIBRARY DESTINATION .)
  install(DIRECTORY ops/ DESTINATION _ops FILES_MATCHING PATTERN "*.py" PATTERN kernels EXCLUDE
          PATTERN __pycache__ EXCLUDE)
endif()
