moejit_module(api SOURCES cache_builder.cpp prepare.cpp USES moejit_ops moejit_tuning moejit_runtime)

add_library(moejit SHARED c_abi.cpp import_abi.cpp ops_abi.cpp)
add_library(moejit::moejit ALIAS moejit)
target_link_libraries(moejit PRIVATE moejit_api moejit_importing)
target_include_directories(moejit PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_compile_options(moejit PRIVATE -Wall -Wextra)
target_compile_definitions(moejit PRIVATE MOEJIT_VERSION_TEXT="${PROJECT_VERSION}")
# Hidden visibility alone would still export the standard library's templates.
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_options(moejit PRIVATE "LINKER:--version-script=${exports}")
set_target_properties(moejit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                      LINK_DEPENDS "${exports}" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

include("${PROJECT_SOURCE_DIR}/cmake/install.cmake")
