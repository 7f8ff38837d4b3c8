# The probe's device code is embedded as text for NVRTC.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS probe_kernels.hpp)
file(READ probe_kernels.hpp probe_kernels)
configure_file(probe_source.cpp.in probe_source.cpp @ONLY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moejit_module(tuning SOURCES ${sources} "${CMAKE_CURRENT_BINARY_DIR}/probe_source.cpp"
              USES moejit_runtime moejit_reference nlohmann_json::nlohmann_json)
