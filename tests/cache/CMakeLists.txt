moejit_test(cache_tests unit SOURCES size_test.cpp store_test.cpp USES moejit_cache)
