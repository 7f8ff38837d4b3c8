add_executable(gpu_tests cases_test.cpp crowding_cases.cpp gpu.cpp large_cases.cpp)
target_compile_options(gpu_tests PRIVATE -Wall -Wextra)
target_link_libraries(gpu_tests PRIVATE moejit_cases moejit_tuning GTest::gtest_main)
add_dependencies(gpu_programs gpu_tests)

# One process for all the cases, so that they share a context and compile their kernels together.
add_test(NAME gpu_cases COMMAND gpu_tests --gtest_brief=1)
set_tests_properties(gpu_cases PROPERTIES LABELS gpu TIMEOUT 1200 SKIP_REGULAR_EXPRESSION "there is no GPU")
