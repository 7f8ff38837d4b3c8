moejit_test(cli_test unit SOURCES cli_test.cpp USES moejit_codegen nlohmann_json::nlohmann_json)
target_compile_definitions(cli_test PRIVATE MOEJIT_PROGRAM="$<TARGET_FILE:moejit_cli>")
add_dependencies(cli_test moejit_cli)
