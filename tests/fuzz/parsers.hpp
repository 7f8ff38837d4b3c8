// Every parser of ours that reads a user's bytes, for libFuzzer and for the seeded mutation test alike.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moejit::fuzz {

struct Parser {
  std::string name;
  /// Whether the bytes were accepted. It throws only if the parser broke a promise.
  bool (*accepts)(std::string_view bytes);
  std::vector<std::string> seeds;  ///< All are accepted
};

[[nodiscard]] const std::vector<Parser>& parsers();

}  // namespace moejit::fuzz
