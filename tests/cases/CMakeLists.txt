add_library(moejit_cases STATIC basic_cases.cpp call.cpp failure_cases.cpp feature_cases.cpp foreign_weights.cpp
                                format_cases.cpp gemm_cases.cpp layer.cpp random_cases.cpp shard_cases.cpp table.cpp
                                tensor.cpp weights.cpp)
target_include_directories(moejit_cases SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
target_link_libraries(moejit_cases PUBLIC moejit_reference GTest::gmock)
target_compile_options(moejit_cases PRIVATE -Wall -Wextra)
