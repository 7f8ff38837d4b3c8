#include "cli/bench_suite.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>

#include "codegen/names.hpp"
#include "codegen/spec.hpp"

// After <limits>, which it uses without including.
#define CSV_IO_NO_THREAD
#include <libfccp/csv.h>

namespace moejit::cli {
namespace {

constexpr std::size_t max_columns = 1000;
constexpr auto required_columns =
    std::to_array<const char*>({"experts", "top_k", "hidden", "intermediate", "weights", "tokens"});

// The parser's own reader wants its columns fixed at compile time, so this uses the parts that it is made of.
Cells split(char* line) {
  using Quoting = io::double_quote_escape<',', '"'>;
  if (std::strchr(line, '\r') != nullptr) {
    throw Failure(Fault::invalid_argument, "it has a lone carriage return; save the file with LF or CRLF line ends");
  }
  Cells cells;
  for (bool more = true; more;) {
    if (cells.size() == max_columns) throw Failure(Fault::invalid_argument, "it has over {} columns", max_columns);
    char* begin = line;
    char* end = begin + (Quoting::find_next_column_end(begin) - begin);
    more = *end != '\0';
    line = end + 1;
    io::trim_chars<' ', '\t'>::trim(begin, end);
    Quoting::unescape(begin, end);
    io::trim_chars<' ', '\t'>::trim(begin, end);
    cells.emplace_back(begin, end);
  }
  return cells;
}

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

Cells read_header(Cells names) {
  for (std::string& name : names) {
    name = lower_case(name);
    std::ranges::replace(name, ' ', '_');
  }
  for (const std::string& name : names) {
    if (!name.empty() && std::ranges::count(names, name) > 1) {
      throw Failure(Fault::invalid_argument, "the header has the column '{}' twice; keep one", name);
    }
  }
  for (const char* name : required_columns) {
    if (std::ranges::find(names, name) != names.end()) continue;
    throw Failure(Fault::invalid_argument,
                  "the header has no column '{}'; the first line must be UTF-8 and name {}, with commas between them",
                  name, fmt::join(required_columns, ", "));
  }
  return names;
}

template <class Number>
std::optional<Number> parse(const std::string& text) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc{} || result.ptr != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

SuiteRow read_row(const Cells& names, const Cells& cells) {
  const auto is_filled = [](const std::string& cell) { return !cell.empty(); };
  if (cells.size() > names.size() && std::any_of(cells.begin() + std::ssize(names), cells.end(), is_filled)) {
    throw Failure(Fault::invalid_argument,
                  "it has {} cells and the header has {}; put quotes round a cell with a comma", cells.size(),
                  names.size());
  }
  SuiteRow row;
  std::map<std::string, std::string> named;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::string& cell = named[names[i]] = i < cells.size() ? cells[i] : "";
    const bool is_required = std::ranges::find(required_columns, names[i]) != required_columns.end();
    if (!is_required && !names[i].empty() && names[i] != "layer") row.other_cells.emplace_back(names[i], cell);
  }
  const auto whole = [&](const char* name) {
    // pandas writes 256.0. More zeros could be a thousands group, as in 1.000.
    const std::string& text = named[name];
    if (const auto value = parse<int>(text.substr(0, text.size() - (text.ends_with(".0") ? 2 : 0)))) return *value;
    throw Failure(Fault::invalid_argument, "{} is '{}'; write a whole number in digits alone", name, text);
  };
  const auto figure = [&](const char* name) {
    const auto value = parse_number(named[name]);
    if (named[name].empty() || value > 0) return value;
    throw Failure(Fault::invalid_argument, "{} is '{}'; write a positive number such as 29.9, or nothing", name,
                  named[name]);
  };

  row.layer = named["layer"];
  row.spec = {.experts = whole("experts"),
              .top_k = whole("top_k"),
              .hidden = whole("hidden"),
              .intermediate = whole("intermediate")};
  set_weights(row.spec, "weights", named["weights"]);
  codegen::check_spec(row.spec);
  row.tokens = whole("tokens");
  if (row.tokens < 1 || row.tokens > codegen::max_plan_tokens) {
    throw Failure(Fault::invalid_argument, "tokens is {}; it must be from 1 to {}", row.tokens,
                  codegen::max_plan_tokens);
  }
  row.distinct_experts = figure("distinct_experts");
  row.best_peer_us = figure("best_peer_us");
  return row;
}

}  // namespace

void set_weights(Spec& spec, std::string_view field, const std::string& name) {
  if (const std::string weights = lower_case(name); weights == "bf16" || weights == "fp16") {
    spec.weights = WeightFormat::native;
    spec.dtype = codegen::parse_name<DType>(field, weights);
  } else {
    spec.weights = codegen::parse_name<WeightFormat>(fmt::format("{}, when not bf16 or fp16,", field), weights);
  }
}

std::optional<double> parse_number(const std::string& text) { return parse<double>(text); }

void for_each_csv_row(const std::string& path, const std::function<void(const Cells&)>& visit) {
  std::optional<io::LineReader> reader;
  const auto place = [&] { return reader ? fmt::format("{}, line {}", path, reader->get_file_line()) : path; };
  try {
    reader.emplace(path);
    int rows = 0;
    while (char* line = reader->next_line()) {
      const Cells cells = split(line);
      if (std::ranges::all_of(cells, &std::string::empty)) continue;
      if (rows++ > max_suite_rows) {
        throw Failure(Fault::invalid_argument, "there may be at most {} rows; split the file", max_suite_rows);
      }
      visit(cells);
    }
  } catch (const io::error::escaped_string_not_closed&) {
    throw Failure(Fault::invalid_argument, "{}: a quote is not closed; keep each row on one line", place());
  } catch (const std::exception& error) {
    throw Failure(Fault::invalid_argument, "{}: {}", place(), error.what());
  }
}

std::vector<SuiteRow> read_suite(const std::string& path) {
  Cells names;
  std::vector<SuiteRow> rows;
  for_each_csv_row(path, [&](const Cells& cells) {
    if (names.empty()) {
      names = read_header(cells);
    } else {
      rows.push_back(read_row(names, cells));
    }
  });
  if (rows.empty())
    throw Failure(Fault::invalid_argument, "{} has no rows; write one on each line under the header", path);
  return rows;
}

}  // namespace moejit::cli
