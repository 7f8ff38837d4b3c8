#include <nlohmann/json.hpp>

#include "cli/cache_files.hpp"
#include "cli/compile_processes.hpp"
#include "cli/gpu.hpp"
#include "cli/tune_histogram.hpp"
#include "tuning/built_in.hpp"
#include "tuning/choose.hpp"
#include "tuning/tuner.hpp"

namespace moejit::cli {
namespace {

constexpr double seconds_per_layer = 60;
constexpr double exhaustive_seconds_per_layer = 600;
constexpr double gemm_weight = 0.25;  // A GEMM has half the kernels, and no few-token ones

/// Joins a job of equal speed, if there is one. Under recorded routing each rank has a load of its own.
void add_job(std::vector<tuning::TuneJob>& jobs, const NamedSpec& named, double weight, std::vector<double> shares) {
  const auto equal = std::ranges::find_if(jobs, [&](const tuning::TuneJob& job) {
    return shares.empty() && tuning::speed_class(job.specs.front()) == tuning::speed_class(named.spec);
  });
  if (equal == jobs.end()) {
    jobs.push_back({named.name, {named.spec}, named.max_tokens, weight, std::move(shares)});
  } else {
    equal->specs.push_back(named.spec);
  }
}

tuning::TunePlan plan_of(const TuneOptions& options) {
  tuning::TunePlan plan;
  const std::vector<NamedSpec> layers = distinct_layers(options.models);
  const auto histogram = options.histogram.empty() ? std::nullopt : std::optional(Histogram(options.histogram));
  const auto add_layers = [&](const std::vector<NamedSpec>& some) {
    for (const NamedSpec& layer : some) {
      add_job(plan.jobs, layer, 1, histogram ? histogram->shares_of_layer(layer) : std::vector<double>());
    }
  };
  add_layers(layers);
  const double usual_seconds = options.exhaustive ? exhaustive_seconds_per_layer : seconds_per_layer;
  plan.budget_seconds = options.budget.value_or(
      std::min(usual_seconds * static_cast<double>(plan.jobs.size()), tuning::max_budget_seconds));
  tuning::check_budget(plan.budget_seconds);
  if (options.extras) {
    add_layers(distinct_routed_experts(layers));
    for (const NamedSpec& gemm : distinct_grouped_gemms(layers)) {
      add_job(plan.jobs, gemm, gemm_weight, histogram ? histogram->shares_of_gemm(gemm.spec) : std::vector<double>());
    }
  }
  if (options.quick) plan.effort = tuning::Effort::quick;
  if (options.exhaustive) plan.effort = tuning::Effort::exhaustive;
  plan.progress = [](std::string_view text) { fmt::print(stderr, "{}\n", text); };
  return plan;
}

std::string time_cell(const Json& us) { return us.is_number() ? fmt::format("{:.1f}", us.get<double>()) : "-"; }

void print_ranges(const Json& ranges) {
  constexpr auto columns = "{:>8} {:>11} {:>9} {:>9} {:>15} {:>13} {:>6}  {}\n";
  fmt::print(columns, "tokens", "default_us", "tuned_us", "limit_us", "skewed_default", "skewed_tuned", "tried",
             "config");
  for (const Json& range : ranges) {
    if (range.contains("lower")) {
      const Json& lower = range["lower"];
      fmt::print(columns, lower["tokens"].dump(), "", "", "", "", "", "", lower["config"].get<std::string>());
    }
    fmt::print(columns, range["tokens"].dump(), time_cell(range["default_us"]), time_cell(range["tuned_us"]),
               time_cell(range["limit_us"]), time_cell(range["skewed_default_us"]), time_cell(range["skewed_tuned_us"]),
               range["candidates_tried"].dump(), range["config"].get<std::string>());
  }
}

void print_comparisons(const Json& ranges) {
  constexpr auto columns = "{:>8} {:>11} {:>9} {:>11} {:>6}  {}\n";
  fmt::print("Against the whole grid, as the mean of both routings:\n");
  fmt::print(columns, "tokens", "default_us", "tuned_us", "fastest_us", "tried", "fastest");
  for (const Json& range : ranges) {
    const Json grid = range.value("exhaustive", Json());
    if (grid.is_null()) continue;
    fmt::print(columns, range["tokens"].dump(), time_cell(grid["default_us"]), time_cell(grid["tuned_us"]),
               time_cell(grid["fastest_us"]), grid["configs_tried"].dump(), grid["config"].get<std::string>());
  }
}

int tune_on_gpu(const TuneOptions& options, const tuning::TunePlan& plan, tuning::Watch& watch) {
  CompileProcesses compilers(settings_of(options.kernels));
  Gpu gpu(options.kernels, {});
  compilers.serve(gpu.settings);
  const std::string cache = writable_folder(gpu.settings);
  plan.progress(fmt::format("Tuning on {}, for up to {} s", gpu.device.name, plan.budget_seconds));
  Json reports = tuning::tune(gpu.device, gpu.settings, plan, watch);

  int status = 0;
  if (!options.json) fmt::print("Cache: {}\n", cache);
  for (std::size_t index = 0; index < reports.size(); ++index) {
    Json& report = reports[index];
    const tuning::TuneJob& job = plan.jobs[index];
    report.update({{"layer", job.name}, {"spec", to_json(job.specs.front())}, {"specs", job.specs.size()}});
    if (report.contains("error")) {
      fmt::print(stderr, "moejit: cannot tune {}: {}\n", job.name, report["error"].get<std::string>());
      status = 1;
    } else if (!options.json) {
      fmt::print("\n{}{}\n", job.name,
                 job.specs.size() == 1 ? "" : fmt::format(", and {} like it", job.specs.size() - 1));
      print_ranges(report["ranges"]);
      if (options.exhaustive) print_comparisons(report["ranges"]);
    }
  }
  if (options.json) {
    print_json({{"gpu", gpu.device.name},
                {"hardware", tuning::hardware_key(gpu.device)},
                {"cache", cache},
                {"seconds", seconds_since(plan.start)},
                {"layers", reports}});
  }
  return status;
}

}  // namespace

int tune(const TuneOptions& options) {
  const tuning::TunePlan plan = plan_of(options);
  return tuning::run_watched([&](tuning::Watch& watch) { return tune_on_gpu(options, plan, watch); },
                             settings_of(options.kernels).log);
}

}  // namespace moejit::cli
