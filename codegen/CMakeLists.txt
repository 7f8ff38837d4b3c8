file(GLOB_RECURSE template_files CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/templates/*.hpp")
add_custom_command(
  OUTPUT template_headers.cpp
  COMMAND "${CMAKE_COMMAND}" "-DTEMPLATES=${PROJECT_SOURCE_DIR}/templates" -DOUTPUT=template_headers.cpp
          -P "${PROJECT_SOURCE_DIR}/cmake/embed_templates.cmake"
  DEPENDS ${template_files} "${PROJECT_SOURCE_DIR}/include/moejit/enums.hpp"
          "${PROJECT_SOURCE_DIR}/cmake/embed_templates.cmake"
  VERBATIM)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moejit_module(codegen SOURCES ${sources} template_headers.cpp USES ${MOEJIT_FMT})
