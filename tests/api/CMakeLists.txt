moejit_test(api_tests unit SOURCES api_test.cpp USES moejit moejit_tuning stand_in ${MOEJIT_FMT})
moejit_test(api_gpu_tests gpu SOURCES gpu_test.cpp USES moejit moejit_runtime moejit_reference)
