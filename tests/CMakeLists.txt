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

file(GLOB test_lists CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(test_list IN LISTS test_lists)
  get_filename_component(folder "${test_list}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()
