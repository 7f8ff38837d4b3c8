#include "cli/bench_report.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/csv.hpp"
#include "cli/output.hpp"
#include "codegen/names.hpp"

namespace moejit::cli {
namespace {

constexpr auto table_columns = "{:<18} {:<9} {:>6} {:>9} {:>9} {:>9} {:>7} {:>7}  {}\n";

std::string fixed(std::optional<double> value, int digits) {
  return value ? fmt::format("{:.{}f}", *value, digits) : "-";
}

/// Null for one that is absent or not finite.
Json number(std::optional<double> value, int digits) {
  const std::optional<double> rounded = parse_number(fixed(value, digits));
  return rounded ? Json(*rounded) : Json();
}

std::optional<double> speedup(const SuiteRow& row, const Measurement& measurement) {
  if (!row.best_peer_us || !measurement.time_us || measurement.status != "ok") return std::nullopt;
  return *row.best_peer_us / *measurement.time_us;
}

/// A suite that is itself a report has its old results replaced.
Json cells_of(const SuiteRow& row, const Measurement& measurement) {
  Json cells = {{"layer", row.layer},
                {"experts", row.spec.experts},
                {"top_k", row.spec.top_k},
                {"hidden", row.spec.hidden},
                {"intermediate", row.spec.intermediate},
                {"weights", codegen::weights_name(row.spec)},
                {"tokens", row.tokens}};
  for (const auto& [name, text] : row.other_cells) {
    const std::optional<double> value = parse_number(text);
    cells[name] = value ? Json(*value) : Json(text);
    if (text.empty()) cells[name] = nullptr;
  }
  cells["time_us"] = number(measurement.time_us, 2);
  cells["error"] = number(measurement.error, 5);
  cells["measured_read_us"] = number(measurement.read_us, 2);
  cells["measured_distinct_experts"] = number(measurement.distinct_experts, 2);
  cells["speedup"] = number(speedup(row, measurement), 3);
  cells["over_plain"] = number(measurement.over_plain, 3);
  cells["config"] = measurement.config;
  cells["steps"] = measurement.steps;
  cells["status"] = measurement.status;
  return cells;
}

void print_csv(const Json& cells, bool with_header) {
  std::vector<std::string> names;
  std::vector<std::string> values;
  for (const auto& [name, value] : cells.items()) {
    names.push_back(csv_text(name));
    values.push_back(value.is_string() ? csv_text(value) : value.dump());
    if (value.is_null()) values.back().clear();
  }
  if (with_header) fmt::print("{}\n", fmt::join(names, ","));
  fmt::print("{}\n", fmt::join(values, ","));
}

std::optional<double> geometric_mean(const std::vector<double>& values) {
  double log_sum = 0;
  for (const double value : values) log_sum += std::log(value);
  return values.empty() ? std::nullopt : std::optional(std::exp(log_sum / static_cast<double>(values.size())));
}

}  // namespace

BenchReport::BenchReport(Format format, std::string gpu)
    : format_(format), gpu_(std::move(gpu)), table_(format == Format::table ? stdout : stderr) {
  fmt::print(table_, "{}\n", gpu_);
  fmt::print(table_, table_columns, "layer", "weights", "tokens", "time_us", "read_us", "peer_us", "speedup", "error",
             "config");
}

void BenchReport::add(const SuiteRow& row, const Measurement& measurement) {
  std::vector<std::string> notes = {measurement.config, measurement.steps, measurement.status};
  if (measurement.over_plain) notes.push_back(fmt::format("{:.3f} x plain", *measurement.over_plain));
  std::erase_if(notes, [](const std::string& note) { return note.empty() || note == "ok"; });
  fmt::print(table_, table_columns, row.layer, codegen::weights_name(row.spec), row.tokens,
             fixed(measurement.time_us, 2), fixed(measurement.read_us, 1), fixed(row.best_peer_us, 1),
             fixed(speedup(row, measurement), 3), fixed(measurement.error, 4), fmt::join(notes, "  "));
  if (format_ == Format::csv) print_csv(cells_of(row, measurement), lines_.empty());
  std::fflush(stdout);
  lines_.push_back({&row, measurement});
}

void BenchReport::finish() const {
  std::vector<const Line*> fastest;
  for (const Line& line : lines_) {
    if (line.measurement.status != "ok") continue;
    if (fastest.empty() || fastest.back()->row != line.row) fastest.push_back(&line);
    if (line.measurement.time_us < fastest.back()->measurement.time_us) fastest.back() = &line;
  }
  std::vector<double> times;
  std::vector<double> over_read;
  std::vector<double> speedups;
  for (const Line* line : fastest) {
    const Measurement& measurement = line->measurement;
    if (!measurement.time_us) continue;
    times.push_back(*measurement.time_us);
    if (measurement.read_us) over_read.push_back(*measurement.time_us / *measurement.read_us);
    if (const auto ratio = speedup(*line->row, measurement)) speedups.push_back(*ratio);
  }
  std::optional<double> least_speedup;
  if (!speedups.empty()) least_speedup = std::ranges::min(speedups);

  fmt::print(table_, "Geometric means over the {} rows with a right result: {} us, {} x the read limit\n",
             fastest.size(), fixed(geometric_mean(times), 2), fixed(geometric_mean(over_read), 3));
  if (least_speedup) {
    fmt::print(table_, "best_peer_us / time_us over {} rows: geometric mean {}, least {}\n", speedups.size(),
               fixed(geometric_mean(speedups), 3), fixed(least_speedup, 3));
  }
  if (format_ != Format::json) return;
  Json rows = Json::array();
  for (const Line& line : lines_) rows.push_back(cells_of(*line.row, line.measurement));
  print_json({{"gpu", gpu_},
              {"rows", rows},
              {"geometric_means",
               {{"rows", fastest.size()},
                {"time_us", number(geometric_mean(times), 2)},
                {"time_over_read", number(geometric_mean(over_read), 3)},
                {"speedup", number(geometric_mean(speedups), 3)}}},
              {"least_speedup", number(least_speedup, 3)}});
}

}  // namespace moejit::cli
