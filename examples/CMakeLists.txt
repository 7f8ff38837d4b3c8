# Also builds alone, against an installed moejit: cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.22)
project(moejit_examples LANGUAGES C CXX)

if(NOT TARGET moejit::moejit)
  find_package(moejit REQUIRED)
endif()

# The examples get their memory and streams from the CUDA runtime, as an engine does. The library does not need it.
find_package(CUDAToolkit QUIET)
if(NOT TARGET CUDA::cudart_static)
  message(STATUS "The CUDA runtime was not found, so the examples are left out")
  return()
endif()

foreach(source layer_in_c.c layer.cpp graph.cpp)
  get_filename_component(name ${source} NAME_WE)
  add_executable(example_${name} ${source})
  target_compile_features(example_${name} PRIVATE c_std_99 cxx_std_20)
  target_compile_options(example_${name} PRIVATE -Wall -Wextra)
  target_link_libraries(example_${name} PRIVATE moejit::moejit CUDA::cudart_static m)
endforeach()
