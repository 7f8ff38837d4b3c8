#include "models/node.hpp"

#include <array>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "codegen/error.hpp"
#include "models/model.hpp"

namespace moejit::models {
namespace {

using nlohmann::json;

/// Python writes NaN and Infinity bare, which JSON does not allow.
std::string quote_non_finite_numbers(std::string_view text) {
  std::string quoted;
  bool in_string = false;
  while (!text.empty()) {
    std::size_t length = in_string && text[0] == '\\' ? 2 : 1;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && text.starts_with(word)) length = word.size();
    }
    const std::string_view quote = !in_string && length > 1 ? "\"" : "";
    quoted.append(quote).append(text.substr(0, length)).append(quote);
    in_string ^= text[0] == '"';
    text.remove_prefix(std::min(length, text.size()));
  }
  return quoted;
}

}  // namespace

Node Node::parse(std::string_view text, const std::string& prefix) {
  try {
    Node top(std::make_shared<const json>(json::parse(quote_non_finite_numbers(text))), prefix);
    if (top.value_->is_object()) return top;
  } catch (const json::exception& error) {
    throw Failure(Fault::invalid_argument, "{}this is not JSON in UTF-8: {:.300}", prefix, error.what());
  }
  throw Failure(Fault::invalid_argument, "{}the top of the file must be a JSON object", prefix);
}

Node Node::read(const std::filesystem::path& file, const std::string& prefix) {
  std::ifstream stream(file, std::ios::binary);
  std::string text;
  std::array<char, 1 << 16> block{};
  while (stream && std::ssize(text) <= max_config_bytes) {
    stream.read(block.data(), block.size());
    text.append(block.data(), stream.gcount());
  }
  if (std::ssize(text) > max_config_bytes) {
    throw Failure(Fault::invalid_argument, "{}the file is over {} MiB, the limit for a config; is it the right file?",
                  prefix, max_config_bytes >> 20);
  }
  if (!stream.eof()) throw Failure(Fault::io, "{}cannot be read: {}", prefix, std::generic_category().message(errno));
  return parse(text, prefix);
}

Node::operator bool() const { return value_ != nullptr && !value_->is_null(); }
bool Node::is_list() const { return value_ != nullptr && value_->is_array(); }
bool Node::is_text() const { return value_ != nullptr && value_->is_string(); }

Node Node::child(const json* value, std::string_view name) const {
  const bool at_top = key_.empty() || key_.ends_with(' ');
  return {{value_, value}, fmt::format("{}{}{}", key_, at_top ? "" : ".", name)};
}

Node Node::operator[](std::string_view name) const {
  if (const std::size_t dot = name.find('.'); dot != std::string_view::npos) {
    return (*this)[name.substr(0, dot)][name.substr(dot + 1)];
  }
  if (!*this) return child(nullptr, name);
  if (!value_->is_object()) reject("it must be an object");
  const auto found = value_->find(std::string(name));
  return child(found != value_->end() ? &*found : nullptr, name);
}

Node Node::first_of(const std::vector<std::string_view>& names) const {
  Node best = (*this)[names.front()];
  for (const std::string_view name : names) {
    Node node = (*this)[name];
    if (node) return node;
    if (!node.is_absent()) best = node;
  }
  return best;
}

Node Node::by_aliases(const std::vector<std::string_view>& names) const {
  Node first = first_of(names);
  for (const std::string_view name : names) {
    const Node other = (*this)[name];
    if (other && other.value_->is_primitive() && *other.value_ != *first.value_) {
      first.reject(
          fmt::format("{} means the same but is {:.80}, so make them agree", other.key_, other.value_->dump()));
    }
  }
  return first;
}

Node Node::at(int index) const {
  if (!is_list() || index >= std::ssize(*value_)) reject(fmt::format("it must be a list of at least {}", index + 1));
  return child(&(*value_)[index], std::to_string(index));
}

std::vector<Node> Node::items() const {
  std::vector<Node> nodes;
  if (!*this) return nodes;
  if (!is_list()) reject("it must be a list");
  for (int index = 0; index < std::ssize(*value_); ++index) nodes.push_back(at(index));
  return nodes;
}

std::vector<std::pair<std::string, Node>> Node::members() const {
  std::vector<std::pair<std::string, Node>> nodes;
  if (!*this) return nodes;
  if (!value_->is_object()) reject("it must be an object");
  for (const auto& [name, value] : value_->items()) nodes.emplace_back(name, child(&value, name));
  return nodes;
}

int Node::integer() const {
  const double value = *this && value_->is_number() ? value_->get<double>() : NAN;
  if (value != std::trunc(value) || std::abs(value) > INT32_MAX) reject("it must be a 32-bit integer");
  return static_cast<int>(value);
}

float Node::number() const {
  if (!*this || !value_->is_number() || std::abs(value_->get<double>()) > std::numeric_limits<float>::max()) {
    reject("it must be a finite number");
  }
  return value_->get<float>();
}

bool Node::boolean() const {
  if (*this && value_->is_boolean()) return value_->get<bool>();
  if (!*this || (*value_ != 0 && *value_ != 1)) reject("it must be true or false");
  return *value_ == 1;
}

std::string Node::text() const {
  if (!is_text()) reject("it must be a string");
  return value_->get<std::string>();
}

std::string Node::word() const { return lower_case(text()); }

int Node::count_or(int fallback, int least) const {
  if (!*this) return fallback;
  if (integer() < least) reject(fmt::format("it must be at least {}", least));
  return integer();
}

void Node::reject(std::string_view reason) const {
  std::string shown = "missing";
  if (is_list()) {
    shown = fmt::format("a list of {}", value_->size());
  } else if (!is_absent()) {
    shown = value_->is_object() ? "an object" : value_->dump(-1, ' ', true);
  }
  throw Failure(Fault::invalid_argument, "{} is {:.80}; {}", key_, shown, reason);
}

}  // namespace moejit::models
