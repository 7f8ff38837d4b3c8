#include <gtest/gtest.h>

#include <random>

#include "tests/fuzz/parsers.hpp"

namespace moejit::fuzz {
namespace {

std::string mutated(std::string bytes, std::mt19937& random) {
  static const std::vector<std::string> words{"0", "-1", "2147483648", "1e999", "\"", ",", "\n", "[", "../", {'\0'}};
  for (unsigned changes = 1 + random() % 3; changes > 0 && !bytes.empty(); --changes) {
    const std::size_t at = random() % bytes.size();
    switch (random() % 6) {
      case 0: bytes[at] = static_cast<char>(bytes[at] ^ (1 << random() % 8)); break;
      case 1: bytes[at] = static_cast<char>('0' + random() % 10); break;
      case 2: bytes.resize(at); break;
      case 3: bytes.erase(at, 1 + random() % 8); break;
      case 4: bytes.insert(at, bytes.substr(random() % bytes.size(), random() % 600)); break;
      default: bytes.replace(at, random() % 3, words[random() % words.size()]);
    }
  }
  return bytes;
}

TEST(Parsers, AcceptTheirSeedsAndKeepTheirPromisesOnMutations) {
  std::mt19937 random(1);
  for (const Parser& parser : parsers()) {
    for (const std::string& seed : parser.seeds) {
      EXPECT_TRUE(parser.accepts(seed)) << parser.name;
      int refused = 0;
      for (int round = 0; round < 500; ++round) {
        const std::string bytes = mutated(seed, random);
        ASSERT_NO_THROW(refused += parser.accepts(bytes) ? 0 : 1) << parser.name << testing::PrintToString(bytes);
      }
      EXPECT_GT(refused, 100) << parser.name;
    }
  }
}

}  // namespace
}  // namespace moejit::fuzz
