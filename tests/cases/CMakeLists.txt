add_library(moejit_cases STATIC basic_cases.cpp call.cpp failure_cases.cpp feature_cases.cpp layer.cpp random_cases.cpp
                                shard_cases.cpp table.cpp tensor.cpp)
target_link_libraries(moejit_cases PUBLIC moejit_reference GTest::gmock)
target_compile_options(moejit_cases PRIVATE -Wall -Wextra)
# The lists of cases do little work, and compile several times faster without optimisation.
set_source_files_properties(basic_cases.cpp failure_cases.cpp feature_cases.cpp random_cases.cpp shard_cases.cpp
                            PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(tensor.cpp PROPERTIES COMPILE_OPTIONS -O2)
