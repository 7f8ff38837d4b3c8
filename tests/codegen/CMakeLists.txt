moejit_test(codegen_tests unit SOURCES codegen_test.cpp USES moejit_codegen)
