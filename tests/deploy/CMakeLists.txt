add_test(NAME compile/deployment_guide COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check_guide" $<TARGET_FILE:moejit_cli>)
set_tests_properties(compile/deployment_guide PROPERTIES LABELS compile TIMEOUT 600)
add_dependencies(compile_programs moejit_cli)

add_test(NAME gpu/serving COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check_serving" $<TARGET_FILE:moejit_cli> qwen3.5-35b)
set_tests_properties(gpu/serving PROPERTIES LABELS gpu TIMEOUT 600 SKIP_RETURN_CODE 77)
add_dependencies(gpu_programs moejit_cli)
