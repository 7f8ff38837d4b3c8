# Writes OUTPUT, a C++ file that holds every header under TEMPLATES as text for NVRTC.
file(GLOB_RECURSE names RELATIVE "${TEMPLATES}" "${TEMPLATES}/*.hpp")
list(SORT names)
set(entries "")
foreach(name IN LISTS names)
  file(READ "${TEMPLATES}/${name}" text)
  string(APPEND entries "    {\"${name}\", R\"moejit(${text})moejit\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"codegen/source.hpp\"

std::span<const moejit::codegen::Header> moejit::codegen::template_headers() {
  static constexpr Header headers[] = {
${entries}  };
  return headers;
}
")
