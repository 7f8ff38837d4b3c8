// The libraries' headers, parsed once for each sanitizer build. The plain build and clang-tidy do without this file, so
// they notice a missing #include.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cmath>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <ranges>
#include <set>
#include <span>
#include <sstream>
#include <thread>

// Templates that many units use are instantiated here, once. Nothing calls this.
inline void instantiate_common_templates(const std::string& text) {
  const auto through = [&](auto json) {
    json = json.parse(text);
    json[text] = {{"a", 1}, {"b", 1.0}, {"c", true}, {text, text.size()}};
    return json.dump() + json.at("a").template get<std::string>();
  };
  EXPECT_THAT(through(nlohmann::json()), testing::HasSubstr(text));
  EXPECT_EQ(through(nlohmann::ordered_json()), fmt::format("{}{}{}{}", 1, 1.0, text, text.size()));
}
