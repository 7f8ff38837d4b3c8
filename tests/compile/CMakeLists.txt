moejit_test(compile_tests compile SOURCES layer_test.cpp ops_test.cpp USES moejit_importing moejit_ops)
