// What every command prints alike.
#pragma once

#include <fmt/format.h>

#include <nlohmann/json_fwd.hpp>

#include "moejit/spec.hpp"

namespace moejit::cli {

using Json = nlohmann::ordered_json;

/// Every field by name, as `describe --json` prints it.
[[nodiscard]] Json to_json(const Spec& spec);
/// Writes a command's `--json` report to standard output.
void print_json(const Json& report);

template <class... Values>
void warn(fmt::format_string<Values...> message, Values&&... values) {
  fmt::print(stderr, "moejit: warning: {}\n", fmt::format(message, std::forward<Values>(values)...));
}

}  // namespace moejit::cli
