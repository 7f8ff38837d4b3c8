moejit_test(cache_tests unit SOURCES store_test.cpp USES moejit_cache)
