moejit_machine_tests(ops SOURCES rows_test.cpp sort_test.cpp top_k_test.cpp USES moejit_cases)
