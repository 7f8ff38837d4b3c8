#include <algorithm>

#include "cli/bench_choice.hpp"
#include "cli/bench_report.hpp"
#include "cli/gpu.hpp"
#include "codegen/launch.hpp"
#include "codegen/spec.hpp"
#include "runtime/plan.hpp"
#include "tuning/check.hpp"
#include "tuning/choose.hpp"
#include "tuning/contest.hpp"
#include "tuning/timing.hpp"

namespace moejit::cli {
namespace {

struct Job {
  const SuiteRow& row;
  std::vector<codegen::Program> programs{};
  std::string unsupported{};  // Why there are no programs
};

/// Neighbouring rows with one Spec, which share their tensors.
struct Layer {
  Spec spec;
  std::vector<Job> jobs{};
  int max_tokens = 0;
};

std::vector<Layer> group(const std::vector<SuiteRow>& rows) {
  std::vector<Layer> layers;
  for (const SuiteRow& row : rows) {
    if (layers.empty() || layers.back().spec != row.spec) layers.push_back({row.spec});
    layers.back().jobs.push_back({row});
    layers.back().max_tokens = std::max(layers.back().max_tokens, row.tokens);
  }
  return layers;
}

/// Without `--config` or `--candidates` a row gets what a plan would run, which may take a search.
void choose_programs(const Gpu& gpu, runtime::Compiler& compiler, const NamedConfigs& named, bool candidates,
                     Layer& layer) {
  try {
    codegen::check_buildable(layer.spec, layer.max_tokens);
  } catch (const Failure& refusal) {
    for (Job& job : layer.jobs) job.unsupported = refusal.what();
    return;
  }
  const codegen::Target& target = compiler.target();
  if (!named.empty() || candidates) {
    for (Job& job : layer.jobs) {
      job.programs = programs_for(job.row, target, named, candidates);
      if (!job.programs.empty()) continue;
      const codegen::Config first = named.at(0).value_or(codegen::Config{});
      job.unsupported = codegen::why_illegal(layer.spec, target, first, job.row.tokens).value_or("");
    }
    return;
  }
  const tuning::Search search = gpu.settings.tune ? tuning::Search::if_unrecorded : tuning::Search::never;
  const tuning::Choices choices =
      tuning::choose_configs(gpu.device, compiler, layer.spec, layer.max_tokens, search, gpu.settings.tune_seconds);
  const auto programs = runtime::generate_ranges(layer.spec, target, layer.max_tokens, choices.configs);
  if (choices.searched > 0) compiler.cubins(runtime::sources_of(programs));
  for (Job& job : layer.jobs) {
    const auto range = std::ranges::lower_bound(choices.records, job.row.tokens, {}, &tuning::Record::tokens);
    job.programs = {programs.at(range - choices.records.begin())};
  }
}

/// Launches overlap, so a step's share is what it adds to the time of those before it.
std::string time_steps(const Gpu& gpu, const tuning::Problem& problem, std::span<const device::Args> calls,
                       const runtime::LoadedProgram& loaded, double whole_us) {
  const codegen::Schedule schedule =
      codegen::schedule(loaded.program(), calls.front(), problem.workspace().data(), gpu.device.multiprocessors);
  std::vector<std::string> steps;
  double before_us = 0;
  for (int count = 1; count <= schedule.launch_count; ++count) {
    const auto prefix = [&](const device::Args& args, void* workspace, CUstream stream) {
      loaded.run(args, workspace, stream, count);
    };
    const double us =
        count == schedule.launch_count ? whole_us : tuning::TimedGraph(problem, calls, prefix).measure_us();
    const std::string& name = loaded.program().kernels[schedule.launches[count - 1].kernel].name;
    steps.push_back(fmt::format("{}={:.1f}", name, us - before_us));
    before_us = us;
  }
  return fmt::to_string(fmt::join(steps, " "));
}

struct Bench {
  const BenchOptions& options;
  const Gpu& gpu;
  runtime::Compiler& compiler;
  const tuning::Probe& probe;
  BenchReport& report;
  bool all_right = true;

  void measure(tuning::Problem& problem, const tuning::Checker& checker, int tokens, const codegen::Program& program,
               Measurement& result) const {
    const runtime::LoadedProgram loaded =
        tuning::load_attempt(gpu.device, program, compiler.attempt(runtime::sources_of({&program, 1})));
    const tuning::CheckResult check =
        checker.check(tokens, tuning::launch_of(loaded), tuning::tolerance_of(program.spec, program.config));
    result.error = check.error;
    if (!check.passed()) result.status = "wrong: " + check.fault;
    const std::vector<device::Args> calls = problem.calls(tokens);
    result.time_us = tuning::TimedGraph(problem, calls, tuning::launch_of(loaded)).measure_us();
    if (options.profile_steps) result.steps = time_steps(gpu, problem, calls, loaded, *result.time_us);
  }

  void time_row(tuning::Problem& problem, const tuning::Checker& checker, const Job& job) {
    const int tokens = job.row.tokens;
    const double distinct = problem.match_distinct_experts(tokens, job.row.distinct_experts);
    const double read_us = tuning::read_limit_us(problem, tokens, distinct);
    for (const codegen::Program& program : job.programs) {
      Measurement result{.config = to_string(program.config), .read_us = read_us, .distinct_experts = distinct};
      try {
        measure(problem, checker, tokens, program, result);
      } catch (const Failure& failure) {
        result.status = fmt::format("failed: {}", failure.what());
      }
      all_right &= result.status == "ok";
      report.add(job.row, result);
      // Nothing can follow a kernel that faulted: the context is lost.
      probe.stream().synchronize();
    }
  }

  void time_layer(const Layer& layer) {
    std::vector<int> token_counts;
    for (const Job& job : layer.jobs) {
      if (!job.programs.empty()) token_counts.push_back(job.row.tokens);
    }
    std::optional<tuning::Problem> problem;
    std::optional<tuning::Checker> checker;
    if (!token_counts.empty()) {
      problem.emplace(
          probe, layer.spec,
          tuning::ProblemOptions{.max_tokens = std::ranges::max(token_counts), .timed = true, .skewed = options.skew});
      checker.emplace(*problem, token_counts, tuning::quick_check);
    }
    for (const Job& job : layer.jobs) {
      if (!job.programs.empty() && problem && checker) {
        time_row(*problem, *checker, job);
      } else {
        report.add(job.row, {.status = "unsupported: " + job.unsupported});
      }
    }
  }
};

}  // namespace

int bench(const BenchOptions& options) {
  const std::vector<SuiteRow> rows = choose_rows(options);
  const NamedConfigs named = read_configs(options.configs);
  const Gpu gpu(options.kernels, options.first_use);
  runtime::Compiler compiler = gpu.make_compiler();
  const tuning::Probe probe = gpu.make_probe();

  // One pass on all cores, so that nothing compiles while the GPU is timed.
  std::vector<Layer> layers = group(rows);
  std::vector<codegen::Program> programs;
  for (Layer& layer : layers) {
    choose_programs(gpu, compiler, named, options.candidates, layer);
    for (const Job& job : layer.jobs) programs.insert(programs.end(), job.programs.begin(), job.programs.end());
  }
  compiler.attempt(runtime::sources_of(programs));

  using Format = BenchReport::Format;
  const Format plain = options.csv ? Format::csv : Format::table;
  BenchReport report(options.json ? Format::json : plain, gpu.device.name);
  Bench bench{options, gpu, compiler, probe, report};
  for (const Layer& layer : layers) bench.time_layer(layer);
  report.finish();
  return bench.all_right ? 0 : 1;
}

}  // namespace moejit::cli
