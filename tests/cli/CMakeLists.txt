moejit_test(cli_test unit SOURCES build_test.cpp cache_test.cpp cli_test.cpp
            USES moejit moejit_bundle moejit_codegen stand_in nlohmann_json::nlohmann_json)
target_compile_definitions(cli_test PRIVATE MOEJIT_PROGRAM="$<TARGET_FILE:moejit_cli>"
                           MOEJIT_OLD_BUNDLE="${CMAKE_CURRENT_SOURCE_DIR}/format-1.tar.gz")
add_dependencies(cli_test moejit_cli)
