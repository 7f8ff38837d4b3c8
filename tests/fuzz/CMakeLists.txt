moejit_test(mutation_tests unit SOURCES mutation_test.cpp parsers.cpp USES moejit_commands)

# Only in the build that tests/fuzz/run makes.
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzzer fuzzer.cpp parsers.cpp)
  target_link_libraries(fuzzer PRIVATE moejit_commands)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
