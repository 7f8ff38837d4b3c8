#include "api/prepare.hpp"

#include <chrono>

#include "codegen/spec.hpp"
#include "tuning/choose.hpp"

namespace moejit::api {
namespace {

using Clock = std::chrono::steady_clock;

Stats stats_of(const runtime::Compiler& compiler, int tuned, Clock::time_point start) {
  const runtime::Compiler::Counts counts = compiler.counts();
  return {.compiled = counts.compiled,
          .cached = counts.cached,
          .tuned = tuned,
          .seconds = std::chrono::duration<double>(Clock::now() - start).count()};
}

/// A cache may have been given its records after it was built.
runtime::Plan plan_or_defaults(const runtime::Device& device, runtime::Compiler& compiler, const Spec& spec,
                               int max_tokens, const std::vector<codegen::Config>& configs) {
  try {
    return {device, compiler, spec, max_tokens, configs};
  } catch (const Failure& miss) {
    const std::vector<codegen::Config> defaults = runtime::default_configs(spec, compiler.target(), max_tokens);
    if (miss.fault() != Fault::no_compiler || configs == defaults) throw;
    try {
      runtime::Plan plan(device, compiler, spec, max_tokens, defaults);
      compiler.settings().log(LogLevel::warning,
                              fmt::format("tuned kernels are missing, so defaults are used: {}", miss.what()));
      return plan;
    } catch (const Failure& failure) {
      if (failure.fault() != Fault::no_compiler) throw;
    }
    throw;
  }
}

}  // namespace

Prepared prepare_plan(const Spec& spec, int max_tokens, const runtime::Device& device,
                      const runtime::Settings& settings) {
  const Clock::time_point start = Clock::now();
  codegen::check_buildable(spec, max_tokens);
  const runtime::RelaxedCaptureScope relaxed;
  const runtime::ContextScope scope(device);
  runtime::Compiler compiler(settings, device.target, runtime::driver().version);
  const tuning::Search search = settings.tune ? tuning::Search::if_unrecorded : tuning::Search::never;
  const tuning::Choices choices =
      tuning::choose_configs(device, compiler, spec, max_tokens, search, settings.tune_seconds);
  runtime::Plan plan = plan_or_defaults(device, compiler, spec, max_tokens, choices.configs);
  const Stats stats = stats_of(compiler, choices.searched, start);
  settings.log(LogLevel::info, fmt::format("plan for {}: {} kernels compiled, {} cached, {} ranges tuned, in {:.3f} s",
                                           device.name, stats.compiled, stats.cached, stats.tuned, stats.seconds));
  return {std::move(plan), stats};
}

Stats build_cache(const Spec& spec, int max_tokens, const codegen::Target& target, const runtime::Settings& settings) {
  const Clock::time_point start = Clock::now();
  codegen::check_buildable(spec, max_tokens);
  // Elsewhere a cache that takes nothing is a warning. Here filling it is the whole job.
  std::string warning;
  runtime::Settings watched = settings;
  watched.log = [&](LogLevel level, std::string_view message) {
    if (level == LogLevel::warning) warning = message;
    settings.log(level, message);
  };
  runtime::Compiler compiler(watched, target);
  std::vector<codegen::Program> programs;
  for (const std::vector<codegen::Config>& configs : tuning::known_configs(compiler, spec, max_tokens)) {
    for (codegen::Program& program : runtime::generate_ranges(spec, target, max_tokens, configs)) {
      programs.push_back(std::move(program));
    }
  }
  compiler.cubins(runtime::sources_of(programs));
  if (const int unstored = compiler.counts().unstored; unstored > 0) {
    throw Failure(Fault::io, "{} kernels were compiled but not stored: {}", unstored, warning);
  }
  return stats_of(compiler, 0, start);
}

}  // namespace moejit::api
