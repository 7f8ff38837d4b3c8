moejit_test(compile_tests compile SOURCES compile_test.cpp USES moejit_runtime)
