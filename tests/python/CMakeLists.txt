# The package as a wheel lays it out, under a Python that has requirements.txt. Tests that need a GPU skip without one.
if(NOT TARGET moejit_torch OR NOT MOEJIT_PYTHON)
  return()
endif()

set(site "${PROJECT_BINARY_DIR}/site")
add_test(NAME python_layout COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --component python --prefix "${site}")
add_test(NAME python COMMAND "${MOEJIT_PYTHON}" -m pytest -q -p no:cacheprovider --show-capture=no
         WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
# They take long, so they start first.
set_tests_properties(python_layout python PROPERTIES LABELS python COST 1000)
set_tests_properties(python_layout PROPERTIES FIXTURES_SETUP site)
set_tests_properties(python PROPERTIES FIXTURES_REQUIRED site TIMEOUT 3600
                     ENVIRONMENT "PYTHONPATH=${site};OMP_NUM_THREADS=1")
