// The CSV files that commands read and write.
#pragma once

#include <charconv>
#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace moejit::cli {

using Cells = std::vector<std::string>;

/// Skips blank rows, and puts the file and the line in front of any error, those of `visit` too. The header is visited
/// first, and does not count towards `max_rows`.
void for_each_csv_row(const std::string& path, int max_rows, const std::function<void(const Cells&)>& visit);

/// A text cell that a spreadsheet reads back as the same text, and never as a formula.
[[nodiscard]] std::string csv_text(std::string text);

/// Empty unless all of `text` is one finite number.
template <class Number = double>
[[nodiscard]] std::optional<Number> parse_number(const std::string& text) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc{} || result.ptr != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

}  // namespace moejit::cli
