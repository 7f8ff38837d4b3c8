#include "cli/bench_suite.hpp"

#include <algorithm>
#include <map>

#include "cli/csv.hpp"
#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "models/model.hpp"
#include "runtime/tensor_check.hpp"

namespace moejit::cli {
namespace {

constexpr auto required_columns =
    std::to_array<const char*>({"experts", "top_k", "hidden", "intermediate", "weights", "tokens"});

Cells read_header(Cells names) {
  for (std::string& name : names) {
    name = models::lower_case(name);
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
    if (const auto value = parse_number<int>(text.substr(0, text.size() - (text.ends_with(".0") ? 2 : 0))))
      return *value;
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
  row.tokens = runtime::within("tokens", whole("tokens"), 1, codegen::max_plan_tokens);
  row.distinct_experts = figure("distinct_experts");
  row.best_peer_us = figure("best_peer_us");
  return row;
}

}  // namespace

void set_weights(Spec& spec, std::string_view field, const std::string& name) {
  if (const std::string weights = models::lower_case(name); weights == "bf16" || weights == "fp16") {
    spec.weights = WeightFormat::native;
    spec.dtype = codegen::parse_name<DType>(field, weights);
  } else {
    spec.weights = codegen::parse_name<WeightFormat>(fmt::format("{}, when not bf16 or fp16,", field), weights);
  }
}

std::vector<SuiteRow> read_suite(const std::string& path) {
  Cells names;
  std::vector<SuiteRow> rows;
  for_each_csv_row(path, max_suite_rows, [&](const Cells& cells) {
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
