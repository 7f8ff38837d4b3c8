#include "cli/bench_report.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/csv.hpp"
#include "cli/options.hpp"
#include "codegen/names.hpp"

namespace moejit::cli {
namespace {

using Json = nlohmann::ordered_json;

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

struct GeometricMean {
  double log_sum = 0;
  int count = 0;

  void add(std::optional<double> value) {
    log_sum += std::log(value.value_or(1));
    count += value ? 1 : 0;
  }
  [[nodiscard]] std::optional<double> value() const {
    return count > 0 ? std::optional(std::exp(log_sum / count)) : std::nullopt;
  }
};

}  // namespace

std::string csv_text(std::string text) {
  if (text.find_first_of("=+-@\t\r") == 0) text.insert(0, "'");
  if (text.find_first_of(",;\"\t\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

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
  GeometricMean time_us;
  GeometricMean over_read;
  GeometricMean over_peer;
  std::optional<double> least_speedup;
  for (const Line* line : fastest) {
    const Measurement& measurement = line->measurement;
    const std::optional<double> ratio = speedup(*line->row, measurement);
    time_us.add(measurement.time_us);
    if (measurement.time_us && measurement.read_us) over_read.add(*measurement.time_us / *measurement.read_us);
    over_peer.add(ratio);
    if (ratio) least_speedup = std::min(*ratio, least_speedup.value_or(*ratio));
  }

  fmt::print(table_, "Geometric means over the {} rows with a right result: {} us, {} x the read limit\n",
             fastest.size(), fixed(time_us.value(), 2), fixed(over_read.value(), 3));
  if (over_peer.count > 0) {
    fmt::print(table_, "best_peer_us / time_us over {} rows: geometric mean {}, least {}\n", over_peer.count,
               fixed(over_peer.value(), 3), fixed(least_speedup, 3));
  }
  if (format_ != Format::json) return;
  Json rows = Json::array();
  for (const Line& line : lines_) rows.push_back(cells_of(*line.row, line.measurement));
  print_json({{"gpu", gpu_},
              {"rows", rows},
              {"geometric_means",
               {{"rows", fastest.size()},
                {"time_us", number(time_us.value(), 2)},
                {"time_over_read", number(over_read.value(), 3)},
                {"speedup", number(over_peer.value(), 3)}}},
              {"least_speedup", number(least_speedup, 3)}});
}

}  // namespace moejit::cli
