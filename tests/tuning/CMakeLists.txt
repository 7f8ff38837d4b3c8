moejit_test(tuning_tests unit USES moejit_commands
            SOURCES search_test.cpp record_test.cpp tune_test.cpp suite_test.cpp random_routing_test.cpp)
target_compile_definitions(tuning_tests PRIVATE MOEJIT_SUITE="${PROJECT_SOURCE_DIR}/bench/h100.csv")
moejit_test(tuning_gpu_tests gpu SOURCES gpu_test.cpp USES moejit_tuning)
