#include "api/prepare.hpp"

#include "codegen/spec.hpp"
#include "runtime/clock.hpp"
#include "runtime/spec_text.hpp"
#include "tuning/choose.hpp"

namespace moejit::api {
namespace {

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
      throw failure.fault() == Fault::no_compiler ? miss : failure;
    }
  }
}

}  // namespace

std::string plan_flags(const Spec& spec, int max_tokens) {
  return fmt::format("{} --max-tokens {} --no-extras", runtime::flags_of(spec), max_tokens);
}

Prepared prepare_plan(const Spec& spec, int max_tokens, const runtime::Device& device,
                      const runtime::Settings& settings) {
  const Clock::time_point start = Clock::now();
  codegen::check_buildable(spec, max_tokens);
  const runtime::RelaxedCaptureScope relaxed;
  const runtime::ContextScope scope(device);
  runtime::Compiler compiler(settings, device.target, runtime::driver().version, plan_flags(spec, max_tokens));
  const tuning::Choices choices = tuning::choose_configs(device, compiler, spec, max_tokens);
  runtime::Plan plan = plan_or_defaults(device, compiler, spec, max_tokens, choices.configs);
  const runtime::Compiler::Counts counts = compiler.counts();
  const Stats stats{counts.compiled, counts.cached, choices.searched, seconds_since(start)};
  settings.log(LogLevel::info, fmt::format("plan for {}: {} kernels compiled, {} cached, {} ranges tuned, in {:.3f} s",
                                           device.name, stats.compiled, stats.cached, stats.tuned, stats.seconds));
  return {std::move(plan), stats};
}

}  // namespace moejit::api
