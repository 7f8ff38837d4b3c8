#include "tuning/report.hpp"

#include <nlohmann/json.hpp>

#include "codegen/choice.hpp"
#include "tuning/finals.hpp"

namespace moejit::tuning {
namespace {

constexpr std::size_t listed_configs = 8;
constexpr int comparison_rounds = 12;

Json time_or_null(double us) { return us > 0 ? Json(std::round(us * 100) / 100) : Json(); }

/// The fastest few by their first readings, and then the fastest of each family and of codegen's candidates.
Json leaders_of(const Standing& range) {
  const Grid& grid = range.grid();
  const std::vector<codegen::Config> candidates = codegen::candidate_configs(grid.spec, grid.target, grid.tokens);
  Json leaders = Json::array();
  bool has_candidate = false;
  for (const auto& [trial, reading, fault, seconds] : range.ranking()) {
    const bool is_candidate = std::ranges::count(candidates, trial.config) > 0;
    const bool leads =
        range.fastest(trial.config.family)->trial.config == trial.config || (is_candidate && !has_candidate);
    has_candidate |= is_candidate;
    if (leaders.size() >= listed_configs && !leads) continue;
    leaders.push_back({{"config", to_string(trial.config)},
                       {"us", time_or_null(reading.us)},
                       {"skewed_us", time_or_null(reading.skewed_us)},
                       {"candidate", is_candidate}});
  }
  return leaders;
}

}  // namespace

Json range_report(const Standing& range, const Verdict& verdict, double limit_us) {
  Json report = to_json(verdict.record);
  report.update({{"default_us", time_or_null(verdict.untuned.us)},
                 {"tuned_us", time_or_null(verdict.tuned.us)},
                 {"limit_us", time_or_null(limit_us)},
                 {"skewed_default_us", time_or_null(verdict.untuned.skewed_us)},
                 {"skewed_tuned_us", time_or_null(verdict.tuned.skewed_us)},
                 {"default_config", to_string(range.default_config())},
                 {"leaders", leaders_of(range)}});
  return report;
}

Json comparison_report(Trials& trials, const Standing& grid, const Verdict& searched, const Verdict& best,
                       double deadline) {
  const std::array roles{grid.default_config(), searched.record.config, best.fastest};
  std::vector<codegen::Config> configs;
  for (const codegen::Config& config : roles) {
    if (grid.find(config) == nullptr) return {};
    if (std::ranges::count(configs, config) == 0) configs.push_back(config);
  }
  if (!grid.queue().empty() || !await_kernels(trials, grid.tokens(), configs, deadline)) return {};
  const std::vector<Reading> readings = time_in_turns(trials, grid.tokens(), configs, comparison_rounds);
  const auto score = [&](const codegen::Config& config) {
    return time_or_null(readings[std::ranges::find(configs, config) - configs.begin()].score());
  };
  return {{"default_us", score(roles[0])},           {"tuned_us", score(roles[1])},
          {"fastest_us", score(roles[2])},           {"config", to_string(best.fastest)},
          {"configs_tried", grid.outcomes().size()}, {"leaders", leaders_of(grid)}};
}

}  // namespace moejit::tuning
