find_package(GTest REQUIRED)
include(GoogleTest)

foreach(label unit compile sim gpu)
  add_custom_target(${label}_programs)
endforeach()

# One GoogleTest program, whose tests carry a ctest label: unit, compile, sim or gpu.
function(moejit_test name label)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "" "SOURCES;USES")
  add_executable(${name} ${test_SOURCES})
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  target_link_libraries(${name} PRIVATE ${test_USES} GTest::gmock GTest::gtest_main)
  add_dependencies(${label}_programs ${name})
  # The simulator and the GPU run cases of the same names, and ctest would give each the other's label too.
  gtest_discover_tests(${name} TEST_PREFIX ${label}/ DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES LABELS ${label} TIMEOUT 600)
endfunction()

# Cases that run on both machines of machine/. Each has one process, so that the tests share their kernels.
function(moejit_machine_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;USES")
  add_library(${name}_cases OBJECT ${test_SOURCES})
  target_link_libraries(${name}_cases PUBLIC ${test_USES} GTest::gmock)
  target_compile_options(${name}_cases PRIVATE -Wall -Wextra)
  foreach(label sim gpu)
    add_executable(${name}_${label}_tests)
    target_link_libraries(${name}_${label}_tests PRIVATE ${name}_cases ${label}_machine)
    add_dependencies(${label}_programs ${name}_${label}_tests)
    add_test(NAME ${name}_${label} COMMAND ${name}_${label}_tests --gtest_brief=1)
    set_tests_properties(${name}_${label} PROPERTIES LABELS ${label} TIMEOUT 600
                                                     SKIP_REGULAR_EXPRESSION "there is no GPU")
  endforeach()
  target_link_libraries(${name}_sim_tests PRIVATE moejit_sim)
  set_target_properties(${name}_sim_tests PROPERTIES ENABLE_EXPORTS ON)
endfunction()

file(GLOB test_lists CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(test_list IN LISTS test_lists)
  get_filename_component(folder "${test_list}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()
