// A Spec's fields as text, for command lines and tuning records alike.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "codegen/names.hpp"

namespace moejit::runtime {

template <class T>
[[nodiscard]] std::string field_text(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return std::string(codegen::name_of(value));
  } else {
    return fmt::format("{}", value);
  }
}

/// The name and the value of each field that differs from its default, in the Spec's order.
[[nodiscard]] inline std::vector<std::pair<std::string, std::string>> changed_fields(const Spec& spec) {
  std::vector<std::pair<std::string, std::string>> fields;
  codegen::for_each_field(spec, [&](const char* name, auto value) { fields.emplace_back(name, field_text(value)); });
  const Spec defaults;
  codegen::for_each_field(
      defaults, [&](std::string name, auto value) { std::erase(fields, std::pair(name, field_text(value))); });
  return fields;
}

/// "--top-k" for "top_k".
[[nodiscard]] inline std::string flag_of(std::string field) {
  std::ranges::replace(field, '_', '-');
  return "--" + field;
}

/// The flags that make `moejit build` take exactly this Spec.
[[nodiscard]] inline std::string flags_of(const Spec& spec) {
  std::vector<std::string> flags;
  for (const auto& [name, text] : changed_fields(spec)) {
    flags.push_back(flag_of(text == "false" ? "no_" + name : name));
    if (text != "true" && text != "false") flags.push_back(text);
  }
  return fmt::to_string(fmt::join(flags, " "));
}

}  // namespace moejit::runtime
