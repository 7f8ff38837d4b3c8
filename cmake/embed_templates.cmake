# Writes OUTPUT, a C++ file that holds every header under TEMPLATES, and the one that they share with the API, as text for NVRTC.
file(GLOB_RECURSE names RELATIVE "${TEMPLATES}" "${TEMPLATES}/*.hpp")
list(SORT names)
set(entries "")
foreach(name IN LISTS names ITEMS moejit/enums.hpp)
  if(name MATCHES "^moejit/")
    file(READ "${TEMPLATES}/../include/${name}" text)
  else()
    file(READ "${TEMPLATES}/${name}" text)
  endif()
  string(APPEND entries "    {\"${name}\", R\"moejit(${text})moejit\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"codegen/source.hpp\"

std::span<const moejit::codegen::Header> moejit::codegen::template_headers() {
  static constexpr Header headers[] = {
${entries}  };
  return headers;
}
")
