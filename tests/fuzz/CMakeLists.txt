moejit_test(mutation_tests unit SOURCES mutation_test.cpp parsers.cpp USES moejit_commands)

# Only in the build that tests/fuzz/run makes. It compiles just the files that parse, and drops the rest of their code.
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  set(parsing cli/bench_suite.cpp tuning/record.cpp tuning/record_file.cpp)
  list(TRANSFORM parsing PREPEND "${PROJECT_SOURCE_DIR}/")
  add_executable(fuzzer fuzzer.cpp parsers.cpp ${parsing})
  target_include_directories(fuzzer SYSTEM PRIVATE $<TARGET_PROPERTY:moejit_runtime,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_options(fuzzer PRIVATE -ffunction-sections -fdata-sections)
  target_link_libraries(fuzzer PRIVATE moejit_bundle moejit_codegen nlohmann_json::nlohmann_json)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer LINKER:--gc-sections)
endif()
