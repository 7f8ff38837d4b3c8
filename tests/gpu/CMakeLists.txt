moejit_test(gpu_tests gpu SOURCES cases_test.cpp crowding_cases.cpp gpu.cpp large_cases.cpp
            USES moejit_cases moejit_tuning)
