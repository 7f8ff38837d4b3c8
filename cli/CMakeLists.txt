find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
moejit_module(commands SOURCES ${sources} USES moejit_models moejit_api moejit_bundle moejit_importing)

add_executable(moejit_cli main.cpp)
set_target_properties(moejit_cli PROPERTIES OUTPUT_NAME moejit RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
target_compile_options(moejit_cli PRIVATE -Wall -Wextra)
target_compile_definitions(moejit_cli PRIVATE MOEJIT_VERSION_TEXT="${PROJECT_VERSION}")
target_link_libraries(moejit_cli PRIVATE moejit_commands CLI11::CLI11)
install(TARGETS moejit_cli)
