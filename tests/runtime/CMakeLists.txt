# In a folder of its own, so that only the programs that link it can take it for the driver.
add_library(stand_in SHARED stand_in.cpp)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY stand_in)
target_include_directories(stand_in PUBLIC "${PROJECT_SOURCE_DIR}")
target_include_directories(stand_in SYSTEM PUBLIC "${MOEJIT_cuda_INCLUDE_DIR}" "${MOEJIT_nvrtc_INCLUDE_DIR}")
target_compile_options(stand_in PRIVATE -Wall -Wextra)
target_link_libraries(stand_in PRIVATE ${CMAKE_DL_LIBS})
# An old-style RPATH, which comes before a real driver in LD_LIBRARY_PATH.
target_link_options(stand_in INTERFACE "LINKER:--disable-new-dtags")

moejit_test(runtime_tests unit SOURCES bind_test.cpp compiler_test.cpp USES moejit_runtime stand_in)
