// libFuzzer's entry points, for tests/fuzz/run. The variable PARSER names the parser, and CORPUS gets its seeds.
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "tests/fuzz/parsers.hpp"

namespace {
const moejit::fuzz::Parser* chosen = nullptr;
}

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const char* name = std::getenv("PARSER");
  for (const moejit::fuzz::Parser& parser : moejit::fuzz::parsers()) {
    if (name != nullptr && parser.name == name) chosen = &parser;
  }
  if (chosen == nullptr) throw std::invalid_argument("PARSER must name one of those in tests/fuzz/parsers.cpp");
  const char* corpus = std::getenv("CORPUS");
  for (std::size_t i = 0; corpus != nullptr && i < chosen->seeds.size(); ++i) {
    std::ofstream(std::string(corpus) + "/seed" + std::to_string(i), std::ios::binary) << chosen->seeds[i];
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen->accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}
