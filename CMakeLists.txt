cmake_minimum_required(VERSION 3.22)
project(moejit VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
option(MOEJIT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})

find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)

# One folder's code as the static library moejit_NAME. Includes are written from the repository's root.
function(moejit_module name)
  cmake_parse_arguments(PARSE_ARGV 1 module "" "" "SOURCES;USES")
  add_library(moejit_${name} STATIC ${module_SOURCES})
  target_include_directories(moejit_${name} PUBLIC "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
  target_compile_options(moejit_${name} PRIVATE -Wall -Wextra)
  target_link_libraries(moejit_${name} PUBLIC ${module_USES})
endfunction()

foreach(folder codegen cache reference models runtime tuning api cli examples)
  if(EXISTS "${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt")
    add_subdirectory(${folder})
  endif()
endforeach()

# CI compiles each folder as one unit, and this file shares a private name with a neighbour.
set_source_files_properties(tuning/search.cpp DIRECTORY tuning PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(MOEJIT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
