#include <algorithm>

#include "cli/bench_choice.hpp"
#include "cli/bench_report.hpp"
#include "cli/gpu.hpp"
#include "codegen/launch.hpp"
#include "codegen/spec.hpp"
#include "runtime/plan.hpp"
#include "tuning/check.hpp"
#include "tuning/choose.hpp"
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

/// A variant's rows are divided as the `plain` ones are.
std::vector<Layer> group(const std::vector<SuiteRow>& rows, const std::vector<SuiteRow>& plain) {
  std::vector<Layer> layers;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const SuiteRow& row = rows[i];
    if (i == 0 || plain[i].spec != plain[i - 1].spec) layers.push_back({row.spec});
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
  const tuning::Choices choices = tuning::choose_configs(gpu.device, compiler, layer.spec, layer.max_tokens);
  const auto programs = runtime::generate_ranges(layer.spec, target, layer.max_tokens, choices.configs);
  if (choices.searched > 0) compiler.cubins(runtime::sources_of(programs));
  for (Job& job : layer.jobs) {
    job.programs = {programs.at(runtime::range_of(choices.configs, job.row.tokens))};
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

/// The power limit moves the clock by several percent within a second, so the two take turns in the order ABBA, which
/// cancels a steady drift.
double ratio_in_turns(const tuning::TimedGraph& graph, const tuning::TimedGraph& plain) {
  const double call_us = graph.replay_us(0, 1);
  const int replays = call_us < 100 ? 5 : 1;
  std::vector<double> ratios(call_us < 3000 ? 11 : 5);
  for (double& ratio : ratios) {
    const auto time_of = [&](const tuning::TimedGraph& which) { return which.replay_us(replays / 5, replays); };
    const std::array times{time_of(plain), time_of(graph), time_of(graph), time_of(plain)};
    ratio = (times[1] + times[2]) / (times[0] + times[3]);
  }
  return tuning::median(ratios);
}

/// A layer's random tensors, and their right results.
struct Data {
  Data(const BenchOptions& options, const tuning::Probe& probe, const Spec& spec, const std::vector<int>& token_counts)
      : problem(probe, spec, problem_options(options.routing, std::ranges::max(token_counts), /*timed=*/true)),
        checker(problem, token_counts, tuning::quick_check) {}

  tuning::Problem problem;
  tuning::Checker checker;
};

struct Bench {
  const BenchOptions& options;
  const Gpu& gpu;
  runtime::Compiler& compiler;
  const tuning::Probe& probe;
  BenchReport& report;
  bool all_right = true;

  [[nodiscard]] runtime::LoadedProgram load(const codegen::Program& program) const {
    const auto cubins = runtime::cubins_of(compiler.attempt(runtime::sources_of({&program, 1})));
    return runtime::KernelCache().load(gpu.device, program, cubins);
  }

  void measure(Data& data, int tokens, const codegen::Program& program, const tuning::TimedGraph* plain,
               Measurement& result) const {
    const runtime::LoadedProgram loaded = load(program);
    const tuning::CheckResult check =
        data.checker.check(tokens, tuning::launch_of(loaded), tuning::tolerance_of(program.spec, program.config));
    result.error = check.error;
    if (!check.passed()) result.status = "wrong: " + check.fault;
    const std::vector<device::Args> calls = data.problem.calls(tokens);
    const tuning::TimedGraph graph(data.problem, calls, tuning::launch_of(loaded));
    result.time_us = graph.measure_us();
    if (plain != nullptr) result.over_plain = ratio_in_turns(graph, *plain);
    if (options.profile_steps) result.steps = time_steps(gpu, data.problem, calls, loaded, *result.time_us);
  }

  void time_row(Data& data, const Job& job, const tuning::TimedGraph* plain) {
    const int tokens = job.row.tokens;
    const double distinct = data.problem.match_distinct_experts(tokens, job.row.distinct_experts);
    const double read_us = tuning::read_limit_us(data.problem, tokens, distinct);
    for (const codegen::Program& program : job.programs) {
      Measurement result{.config = to_string(program.config), .read_us = read_us, .distinct_experts = distinct};
      try {
        measure(data, tokens, program, plain, result);
      } catch (const Failure& failure) {
        result.status = fmt::format("failed: {}", failure.what());
      }
      all_right &= result.status == "ok";
      report.add(job.row, result);
      // Nothing can follow a kernel that faulted: the context is lost.
      probe.stream().synchronize();
    }
  }

  /// Empty when no row of the layer can run.
  [[nodiscard]] std::unique_ptr<Data> make_data(const Layer& layer) const {
    std::vector<int> token_counts;
    for (const Job& job : layer.jobs) {
      if (!job.programs.empty()) token_counts.push_back(job.row.tokens);
    }
    return token_counts.empty() ? nullptr : std::make_unique<Data>(options, probe, layer.spec, token_counts);
  }

  /// A variant's rows are also timed in turns with those of the `plain` layer.
  std::unique_ptr<Data> time_layer(const Layer& layer, const Layer* plain = nullptr, Data* plain_data = nullptr) {
    std::unique_ptr<Data> data = make_data(layer);
    for (std::size_t i = 0; i < layer.jobs.size(); ++i) {
      const Job& job = layer.jobs[i];
      if (job.programs.empty()) {
        report.add(job.row, {.status = "unsupported: " + job.unsupported});
      } else if (plain == nullptr || plain->jobs[i].programs.empty()) {
        time_row(*data, job, nullptr);
      } else {
        const runtime::LoadedProgram loaded = load(plain->jobs[i].programs.front());
        tuning::Problem& problem = plain_data->problem;
        problem.match_distinct_experts(job.row.tokens, job.row.distinct_experts);
        const tuning::TimedGraph graph(problem, problem.calls(job.row.tokens), tuning::launch_of(loaded));
        time_row(*data, job, &graph);
      }
    }
    return data;
  }
};

}  // namespace

int bench(const BenchOptions& options) {
  const std::vector<std::vector<SuiteRow>> versions = choose_rows(options);
  const NamedConfigs named = read_configs(options.configs);
  const Gpu gpu(options.kernels, options.first_use);
  runtime::Compiler compiler = gpu.make_compiler();
  const tuning::Probe probe = gpu.make_probe();

  // One pass on all cores, so that nothing compiles while the GPU is timed.
  std::vector<std::vector<Layer>> layers;  // The plain ones, and then each variant's
  std::vector<codegen::Program> programs;
  for (const std::vector<SuiteRow>& rows : versions) {
    for (Layer& layer : layers.emplace_back(group(rows, versions.front()))) {
      choose_programs(gpu, compiler, named, options.candidates, layer);
      for (const Job& job : layer.jobs) programs.insert(programs.end(), job.programs.begin(), job.programs.end());
    }
  }
  compiler.attempt(runtime::sources_of(programs));

  using Format = BenchReport::Format;
  const Format unless_json = options.csv ? Format::csv : Format::table;
  BenchReport report(options.json ? Format::json : unless_json, gpu.device.name);
  Bench bench{options, gpu, compiler, probe, report};
  for (std::size_t i = 0; i < layers.front().size(); ++i) {
    const std::unique_ptr<Data> data = bench.time_layer(layers.front()[i]);
    for (const auto& variant : std::span(layers).subspan(1))
      bench.time_layer(variant[i], &layers.front()[i], data.get());
  }
  report.finish();
  return bench.all_right ? 0 : 1;
}

}  // namespace moejit::cli
