add_test(NAME package COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check_install" "${CMAKE_COMMAND}" "${PROJECT_BINARY_DIR}"
                              "${MOEJIT_FMT}")
set_tests_properties(package PROPERTIES LABELS unit TIMEOUT 600 SKIP_RETURN_CODE 77)

foreach(example layer_in_c layer graph)
  if(TARGET example_${example})
    add_test(NAME example_${example} COMMAND example_${example})
    set_tests_properties(example_${example} PROPERTIES LABELS gpu TIMEOUT 600
                         SKIP_REGULAR_EXPRESSION "needs an NVIDIA GPU"
                         ENVIRONMENT "MOEJIT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache")
  endif()
endforeach()
