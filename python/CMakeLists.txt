# The PyTorch ops and the Python package, where MOEJIT_TORCH_DIR names the folder of an installed PyTorch.
if(NOT MOEJIT_TORCH_DIR)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
add_library(moejit_torch MODULE ${sources})
target_include_directories(moejit_torch PRIVATE "${PROJECT_SOURCE_DIR}")
# Searched last, because it has a copy of fmt that the stable ABI forbids.
target_compile_options(moejit_torch PRIVATE "-idirafter${MOEJIT_TORCH_DIR}/include")
# Whichever PyTorch it is built with, the library uses only the stable ABI of 2.11, and so runs on every later one.
target_compile_definitions(moejit_torch PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
target_compile_options(moejit_torch PRIVATE -Wall -Wextra)
target_link_libraries(moejit_torch PRIVATE moejit fmt::fmt-header-only "${MOEJIT_TORCH_DIR}/lib/libtorch_cpu.so"
                                           ${CMAKE_DL_LIBS})
target_link_options(moejit_torch PRIVATE "LINKER:--allow-shlib-undefined")
# One unit, since PyTorch's headers take most of the time. `import torch` has loaded its libraries already.
set_target_properties(moejit_torch PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 INSTALL_RPATH "$ORIGIN"
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

# The component `python` is the whole importable package. A wheel cannot hold links, so the library has its soname.
set(only_in_package COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS moejit_torch LIBRARY DESTINATION _moejit/lib ${only_in_package})
install(TARGETS moejit_cli RUNTIME DESTINATION _moejit/bin ${only_in_package})
install(PROGRAMS "$<TARGET_FILE:moejit>" DESTINATION _moejit/lib RENAME "$<TARGET_SONAME_FILE_NAME:moejit>"
        ${only_in_package})
install(DIRECTORY moejit _moejit DESTINATION . ${only_in_package} PATTERN __pycache__ EXCLUDE)
