# The probe's device code is embedded as text for NVRTC, and the presets' records as they are.
file(GLOB record_tables CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/records/*.jsonl")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS probe_kernels.hpp ${record_tables})
file(READ probe_kernels.hpp probe_kernels)
configure_file(probe_source.cpp.in probe_source.cpp @ONLY)
set(built_in_text "")
foreach(table IN LISTS record_tables)
  file(READ "${table}" text)
  string(APPEND built_in_text "${text}")
endforeach()
configure_file(built_in_text.cpp.in built_in_text.cpp @ONLY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moejit_module(tuning SOURCES ${sources} "${CMAKE_CURRENT_BINARY_DIR}/probe_source.cpp"
                     "${CMAKE_CURRENT_BINARY_DIR}/built_in_text.cpp"
              USES moejit_runtime moejit_reference nlohmann_json::nlohmann_json)
