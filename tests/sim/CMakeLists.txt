find_package(Boost REQUIRED COMPONENTS context CONFIG)

# An object library, because only the kernels that are loaded later refer to most of it.
add_library(moejit_sim OBJECT access.cpp copy_instructions.cpp grid.cpp matrix_instructions.cpp memory.cpp module.cpp
                              number.cpp simulator.cpp thread_instructions.cpp)
target_include_directories(moejit_sim PRIVATE host "${PROJECT_SOURCE_DIR}/templates")
target_compile_options(moejit_sim PRIVATE -Wall -Wextra -Wno-psabi -O2 -fno-strict-aliasing)
target_compile_definitions(moejit_sim PRIVATE "MOEJIT_HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\""
                                              "MOEJIT_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\""
                                              "MOEJIT_SIM_KERNEL_DIR=\"${CMAKE_CURRENT_BINARY_DIR}/kernels\"")
target_link_libraries(moejit_sim PUBLIC moejit_codegen Boost::context ${CMAKE_DL_LIBS})

moejit_test(sim_tests sim SOURCES cases_test.cpp simulator_test.cpp USES moejit_sim moejit_cases)
set_target_properties(sim_tests PROPERTIES ENABLE_EXPORTS ON)
