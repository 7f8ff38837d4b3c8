// Matches a checkpoint's modules against the names and patterns in its quantisation settings.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "models/quantization.hpp"

namespace moejit::models {

/// Of the names with wildcards or regular expressions, in one config. Plain names have no limit.
inline constexpr int max_patterns = 4096;
inline constexpr int max_pattern_length = 2048;

/// Module names and patterns, each with a format. The first that was added wins.
class ModuleRules {
 public:
  /// Called only if its rule decides for some experts: other modules may have formats that we lack.
  using LazyFormat = std::function<Format()>;
  enum class Anchor { start, none };
  enum class Reach { itself, inner_modules };

  /// An entry of a list: a regular expression, a wildcard, or a name with this `reach`.
  void add(std::string entry, const Node& source, LazyFormat format, Reach reach = Reach::inner_modules);
  /// The anchors are those of Python's re.match and re.search.
  void add_regex(const std::string& pattern, Anchor anchor, const Node& source, LazyFormat format);

  /// `names` are the spellings of one module.
  [[nodiscard]] Format format_of(const std::vector<std::string>& names, const LazyFormat& fallback) const;

 private:
  using Matcher = std::function<bool(const std::string&)>;

  void check_limits(const std::string& pattern, const Node& source) const;
  [[nodiscard]] std::size_t first_named(const std::string& name) const;

  std::vector<LazyFormat> formats_;
  std::unordered_map<std::string, std::size_t> names_;
  std::unordered_map<std::string, std::size_t> exact_names_;
  std::vector<std::pair<std::size_t, Matcher>> patterns_;
};

}  // namespace moejit::models
