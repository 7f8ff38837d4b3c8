add_executable(import_bench import.cpp)
set_target_properties(import_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
target_compile_options(import_bench PRIVATE -Wall -Wextra)
target_link_libraries(import_bench PRIVATE moejit moejit_importing)
