#include "models/module_rules.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <regex>

namespace moejit::models {
namespace {

bool is_word_letter(unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

/// Runs of plain text that every match of a valid regular expression holds. Tools write a pattern for each module of
/// each layer, and std::regex would take a minute to try them all on every name.
std::vector<std::string> required_texts(const std::string& pattern) {
  std::vector<std::string> texts{""};
  int depth = 0;
  bool in_class = false;
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    const char letter = pattern[i];
    bool is_plain = is_word_letter(letter);
    if (letter == '\\') {
      is_plain = pattern[++i] == '.';
      while (is_word_letter(pattern[i]) && is_word_letter(pattern[i + 1])) ++i;  // As in \x41
    } else if (in_class || letter == '[') {
      in_class = letter != ']';
    } else {
      if (letter == '|' && depth == 0) return {};
      if (std::string_view("?*{").find(letter) != std::string_view::npos && !texts.back().empty()) {
        texts.back().pop_back();
      }
      if (letter == '(' || letter == '{') ++depth;
      if (letter == ')' || letter == '}') --depth;
    }
    if (is_plain && !in_class && depth == 0) {
      texts.back() += pattern[i];
    } else {
      texts.emplace_back();
    }
  }
  std::erase(texts, "");
  return texts;
}

}  // namespace

void ModuleRules::add(std::string entry, const Node& source, LazyFormat format, Reach reach) {
  // transformers reads every entry as a regular expression, so those that can be nothing else need no "re:".
  if (entry.starts_with("re:") || entry.starts_with(".*") || entry.find_first_of("\\^$(|+") != std::string::npos) {
    add_regex(entry.substr(entry.starts_with("re:") ? 3 : 0), Anchor::start, source, std::move(format));
    return;
  }
  if (entry.find_first_of("*[") != std::string::npos) {
    check_limits(entry, source);
    patterns_.emplace_back(formats_.size(), [entry, inside = entry + ".*"](const std::string& name) {
      return fnmatch(entry.c_str(), name.c_str(), 0) == 0 || fnmatch(inside.c_str(), name.c_str(), 0) == 0;
    });
  } else {
    // AWQ's lists hold substrings, with a dot at either end to mark a whole part.
    if (entry.starts_with('.')) entry.erase(0, 1);
    if (entry.ends_with('.')) entry.pop_back();
    (reach == Reach::itself ? exact_names_ : names_).emplace(std::move(entry), formats_.size());
  }
  formats_.push_back(std::move(format));
}

void ModuleRules::add_regex(const std::string& pattern, Anchor anchor, const Node& source, LazyFormat format) {
  check_limits(pattern, source);
  auto syntax = std::regex::ECMAScript | std::regex::nosubs;
#ifdef __GLIBCXX__
  syntax |= std::regex_constants::__polynomial;  // No pattern can take exponential time
#endif
  std::regex regex;
  try {
    regex.assign(pattern, syntax);
  } catch (const std::regex_error& error) {
    source.reject(fmt::format("the regular expression cannot be used: {}", error.what()));
  }
  const auto flags =
      anchor == Anchor::start ? std::regex_constants::match_continuous : std::regex_constants::match_default;
  patterns_.emplace_back(formats_.size(), [regex, flags, texts = required_texts(pattern)](const std::string& name) {
    const auto is_in_name = [&](const std::string& text) { return name.find(text) != std::string::npos; };
    return std::ranges::all_of(texts, is_in_name) && std::regex_search(name, regex, flags);
  });
  formats_.push_back(std::move(format));
}

void ModuleRules::check_limits(const std::string& pattern, const Node& source) const {
  if (std::ssize(patterns_) < max_patterns && std::ssize(pattern) <= max_pattern_length) return;
  source.reject(fmt::format("a config may have {} patterns of up to {} characters; list plain module names instead",
                            max_patterns, max_pattern_length));
}

Format ModuleRules::format_of(const std::vector<std::string>& names, const LazyFormat& fallback) const {
  std::size_t best = formats_.size();
  for (const std::string& name : names) {
    best = std::min(best, first_named(name));
    for (const auto& [rule, matches] : patterns_) {
      if (rule < best && matches(name)) best = rule;
    }
  }
  return best < formats_.size() ? formats_[best]() : fallback();
}

/// A plain name matches a run of whole parts, so "mlp.gate" does not match "mlp.gate_proj".
std::size_t ModuleRules::first_named(const std::string& name) const {
  std::size_t best = formats_.size();
  if (names_.empty() && exact_names_.empty()) return best;
  const auto look_up = [&](const auto& listed, const std::string& parts) {
    if (const auto found = listed.find(parts); found != listed.end()) best = std::min(best, found->second);
  };
  std::vector<std::size_t> starts{0};
  for (std::size_t end = 0; end <= name.size(); ++end) {
    if (end < name.size() && name[end] != '.') continue;
    for (const std::size_t start : starts) {
      const std::string parts = name.substr(start, end - start);
      look_up(names_, parts);
      if (end == name.size()) look_up(exact_names_, parts);
    }
    starts.push_back(end + 1);
  }
  return best;
}

}  // namespace moejit::models
