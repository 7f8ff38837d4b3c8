#include "api/prepare.hpp"

#include <chrono>

#include "codegen/spec.hpp"
#include "tuning/choose.hpp"

namespace moejit::api {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

std::string plan_flags(const Spec& spec, int max_tokens) {
  return fmt::format("{} --max-tokens {} --no-extras", runtime::flags_of(spec), max_tokens);
}

/// What is built must load wherever this machine's NVRTC's cubins would, so a cached one from a newer NVRTC is a miss.
int oldest_driver_to_serve(const runtime::Settings& settings, const codegen::Target& target) {
  try {
    return settings.no_compile ? 0 : runtime::Nvrtc(settings, target).version();
  } catch (const Failure&) {
    return 0;  // Only a miss needs NVRTC, and that says why there is none
  }
}

/// A cache may have been given its records after it was built.
runtime::Plan plan_or_defaults(const runtime::Device& device, runtime::Compiler& compiler, const Spec& spec,
                               int max_tokens, const runtime::Configs& configs) {
  try {
    return {device, compiler, spec, max_tokens, configs};
  } catch (const Failure& miss) {
    const runtime::Configs defaults = runtime::default_configs(spec, compiler.target(), max_tokens);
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
  runtime::Compiler compiler(settings, device.target, runtime::driver().version, plan_flags(spec, max_tokens));
  const tuning::Search search = settings.tune ? tuning::Search::if_unrecorded : tuning::Search::never;
  const tuning::Choices choices =
      tuning::choose_configs(device, compiler, spec, max_tokens, search, settings.tune_seconds);
  runtime::Plan plan = plan_or_defaults(device, compiler, spec, max_tokens, choices.configs);
  const runtime::Compiler::Counts counts = compiler.counts();
  const Stats stats{counts.compiled, counts.cached, choices.searched, seconds_since(start)};
  settings.log(LogLevel::info, fmt::format("plan for {}: {} kernels compiled, {} cached, {} ranges tuned, in {:.3f} s",
                                           device.name, stats.compiled, stats.cached, stats.tuned, stats.seconds));
  return {std::move(plan), stats};
}

CacheBuilder::Batch& CacheBuilder::batch_for(const codegen::Target& target) {
  for (Batch& batch : batches_) {
    if (batch.compiler.target() == target) return batch;
  }
  runtime::Settings settings = settings_;
  // Pruning waits for the end, when it is known what to spare.
  settings.cache.limit = cache::no_limit;
  settings.log = [this](LogLevel level, std::string_view message) {
    if (level == LogLevel::warning) last_warning_ = message;
    settings_.log(level, message);
  };
  return batches_.emplace_back(std::move(settings), target, oldest_driver_to_serve(settings_, target));
}

void CacheBuilder::add_plan(const Spec& spec, int max_tokens, const codegen::Target& target) {
  codegen::check_buildable(spec, max_tokens);
  for (const runtime::Configs& configs : tuning::known_configs(batch_for(target).compiler, spec, max_tokens)) {
    add(runtime::sources_of(runtime::generate_ranges(spec, target, max_tokens, configs)), target,
        plan_flags(spec, max_tokens));
  }
}

void CacheBuilder::add(std::vector<runtime::Source> sources, const codegen::Target& target,
                       const std::string& build_flags) {
  Batch& batch = batch_for(target);
  for (runtime::Source& source : sources) {
    source.build_flags = build_flags;
    batch.sources.push_back(std::move(source));
  }
}

Stats CacheBuilder::build() {
  Stats stats;
  cache::Keys keys;
  for (auto& [compiler, sources] : batches_) {
    compiler.cubins(sources);
    compiler.forget();
    const runtime::Compiler::Counts counts = compiler.counts();
    // Elsewhere a cache that takes nothing is a warning. Here filling it is the whole job.
    if (counts.unstored > 0) {
      throw Failure(Fault::io, "{} kernels were compiled but not stored: {}", counts.unstored, last_warning_);
    }
    stats.compiled += counts.compiled;
    stats.cached += counts.cached;
    for (const runtime::Source& source : sources) keys.insert(compiler.key_of(source));
  }
  const cache::Layers& layers = settings_.cache;
  const std::uint64_t size = stats.compiled > 0 ? cache::prune(layers.writable, layers.limit, keys).left : 0;
  if (size > layers.limit) {
    cache::prune(layers.writable, layers.limit);
    throw Failure(Fault::io, "these kernels take {}, and the cache's limit is {}; raise MOEJIT_CACHE_LIMIT",
                  cache::size_text(size), cache::size_text(layers.limit));
  }
  stats.seconds = seconds_since(start_);
  return stats;
}

Stats build_cache(const Spec& spec, int max_tokens, const codegen::Target& target, const runtime::Settings& settings) {
  CacheBuilder builder(settings);
  builder.add_plan(spec, max_tokens, target);
  return builder.build();
}

}  // namespace moejit::api
