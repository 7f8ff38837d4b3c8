// A value in a JSON file that knows its own key, so that results and errors can name it.
#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace moejit::models {

class Node {
 public:
  Node() = default;
  /// Accepts what Python writes: NaN and Infinity become strings. `prefix` starts every key.
  [[nodiscard]] static Node parse(std::string_view text, const std::string& prefix = "");
  [[nodiscard]] static Node read(const std::filesystem::path& file, const std::string& prefix = "");

  /// False for a key that is absent or null.
  explicit operator bool() const;
  [[nodiscard]] bool is_absent() const { return value_ == nullptr; }
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_text() const;
  /// The dotted path from the top of the file.
  [[nodiscard]] const std::string& key() const { return key_; }

  /// `name` may be a dotted path.
  [[nodiscard]] Node operator[](std::string_view name) const;
  /// The first of these that has a value; else one that is null; else the first.
  [[nodiscard]] Node first_of(const std::vector<std::string_view>& names) const;
  /// The same for names that mean one thing, and so must agree.
  [[nodiscard]] Node by_aliases(const std::vector<std::string_view>& names) const;
  [[nodiscard]] Node at(int index) const;
  /// Both are empty for a node without a value.
  [[nodiscard]] std::vector<Node> items() const;
  [[nodiscard]] std::vector<std::pair<std::string, Node>> members() const;

  /// Each throws a Failure for a value of another type.
  [[nodiscard]] int integer() const;
  [[nodiscard]] float number() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] std::string text() const;
  /// The text in lower case, for a value that is one of a few names.
  [[nodiscard]] std::string word() const;
  /// For a count: `fallback` without a value, and a Failure below `least`.
  [[nodiscard]] int count_or(int fallback, int least = 0) const;

  /// Throws "KEY is VALUE; REASON".
  [[noreturn]] void reject(std::string_view reason) const;

 private:
  Node(std::shared_ptr<const nlohmann::json> value, std::string key) : value_(std::move(value)), key_(std::move(key)) {}
  [[nodiscard]] Node child(const nlohmann::json* value, std::string_view name) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string key_;
};

}  // namespace moejit::models
