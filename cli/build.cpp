#include <nlohmann/json.hpp>

#include "api/cache_builder.hpp"
#include "cli/cache_files.hpp"
#include "cli/commands.hpp"
#include "cli/compile_processes.hpp"
#include "codegen/spec.hpp"
#include "importing/format.hpp"
#include "ops/sources.hpp"
#include "runtime/spec_text.hpp"
#include "tuning/probe.hpp"
#include "tuning/record_file.hpp"

namespace moejit::cli {
namespace {

using Targets = std::vector<codegen::Target>;

struct RecordedPlan {
  Spec spec;
  codegen::Target target;
  int max_tokens;
};

/// All but the layer's own plan: what else a user of that model may call.
void add_extras(api::CacheBuilder& builder, const NamedSpec& layer, const codegen::Target& target) {
  const std::string flags = fmt::format("{} --max-tokens {}", runtime::flags_of(layer.spec), layer.max_tokens);
  std::vector<codegen::Program> programs;
  if (!layer.spec.gemm_only) programs = ops::programs_for_layer(layer.spec, target);
  for (const importing::Checkpoint checkpoint : importing::checkpoints_for(layer.spec)) {
    programs.push_back({layer.spec, target, {}, importing::kernel_sources(layer.spec, checkpoint)});
  }
  builder.add(runtime::sources_of(programs), target, flags);
  builder.add({tuning::probe_source()}, target, flags);
  for (const std::vector<NamedSpec>& plans : {distinct_grouped_gemms({layer}), distinct_routed_experts({layer})}) {
    for (const NamedSpec& plan : plans) builder.add_plan(plan.spec, plan.max_tokens, target);
  }
}

void add_one_op(api::CacheBuilder& builder, const BuildOptions& options, const Targets& targets) {
  if (!options.models.model.names.empty()) {
    throw Failure(Fault::invalid_argument, "--op takes the op's own flags; a MODEL's ops are built without it");
  }
  const auto kind = codegen::parse_name<ops::Kind>("--op", options.op);
  const Spec spec = unchecked_spec(options.models.model);
  for (const codegen::Target& target : targets) {
    builder.add(runtime::sources_of(std::vector{ops::program_for(kind, spec, target)}), target,
                fmt::format("--op {} {}", codegen::name_of(kind), runtime::flags_of(spec)));
  }
}

/// One for each Spec and target, up to the last range that has a record or to `max_tokens` if that is more.
std::vector<RecordedPlan> recorded_plans(const cache::Files& files, int max_tokens) {
  std::map<std::filesystem::path, RecordedPlan> by_folder;
  for (const auto& [name, bytes] : files) {
    if (is_kernel_name(name)) continue;
    const tuning::RecordSubject record = tuning::check_record(bytes);
    if (const auto reason = record.spec ? models::why_refused(*record.spec) : "it is a later release's") {
      warn("not building the layer of {}: {}", name, *reason);
      continue;
    }
    const RecordedPlan first{*record.spec, record.target, max_tokens};
    RecordedPlan& plan = by_folder.try_emplace(record.file.parent_path(), first).first->second;
    plan.max_tokens = std::max(plan.max_tokens, record.tokens);
  }
  std::vector<RecordedPlan> plans;
  for (const auto& [folder, plan] : by_folder) plans.push_back(plan);
  return plans;
}

template <class T>
void add_if_new(std::vector<T>& values, const T& value) {
  if (std::ranges::find(values, value) == values.end()) values.push_back(value);
}

/// Those of --arch, or else of the records.
Targets targets_of(const BuildOptions& options, const std::vector<RecordedPlan>& recorded) {
  Targets targets;
  for (const std::string& arch : options.architectures) {
    add_if_new(targets, codegen::parse_target(arch, options.kernels.portable));
  }
  if (!targets.empty()) return targets;
  for (const RecordedPlan& plan : recorded) {
    add_if_new(targets, codegen::parse_target(plan.target.arch(), plan.target.portable || options.kernels.portable));
  }
  if (targets.empty()) {
    throw Failure(Fault::invalid_argument,
                  "--arch is not given, and no record names one; add one such as --arch sm_90a");
  }
  return targets;
}

void print_build_report(const BuildOptions& options, const runtime::Settings& settings, const Targets& targets,
                        std::size_t specs, const api::Stats& stats) {
  std::vector<std::string> architectures;
  for (const codegen::Target& target : targets) architectures.push_back(target.arch());
  const std::string arch = fmt::to_string(fmt::join(architectures, ","));
  const std::vector<std::string>& names = options.models.model.names;
  const std::string name = names.empty() ? "custom" : fmt::to_string(fmt::join(names, ","));
  const std::string cache = settings.cache.writable;
  if (options.json) {
    print_json({{"model", name},
                {"arch", arch},
                {"max_tokens", options.models.max_tokens},
                {"specs", specs},
                {"cache", cache},
                {"compiled", stats.compiled},
                {"cached", stats.cached},
                {"seconds", stats.seconds}});
  } else {
    fmt::print("{} for {}, up to {} tokens: {} kernels compiled, {} already cached, in {:.2f} s\n", name, arch,
               options.models.max_tokens, stats.compiled, stats.cached, stats.seconds);
    if (!cache.empty() && !settings.no_compile) fmt::print("Cache: {}\n", cache);
  }
}

}  // namespace

int build(const BuildOptions& options) {
  runtime::Settings settings = settings_of(options.kernels);
  std::optional<CompileProcesses> compilers;
  if (!settings.no_compile) compilers.emplace(settings).serve(settings);
  cache::Files records;
  for (const std::string& path : options.records) read_for_import(path, records);
  if (records.empty() && !options.records.empty()) {
    warn("there are no records in {}; a bundle is read only if it is named itself", fmt::join(options.records, ", "));
  }
  const std::vector<RecordedPlan> recorded = recorded_plans(records, options.models.max_tokens);
  const Targets targets = targets_of(options, recorded);
  const ModelOptions& model = options.models.model;
  const bool records_alone = !recorded.empty() && model.names.empty() && model.fields.empty();

  api::CacheBuilder builder(settings);
  std::vector<NamedSpec> layers;
  if (!options.op.empty()) {
    add_one_op(builder, options, targets);
  } else if (!records_alone) {
    layers = distinct_layers(options.models);
  }
  for (const RecordedPlan& plan : recorded) {
    codegen::check_buildable(plan.spec, plan.max_tokens);
    layers.push_back({"", plan.spec, plan.max_tokens});
  }
  // Only now, with the command line known to be good. The kernels are those that the cache's records name.
  if (settings.no_compile) {
    require_in_cache(settings, records);
  } else if (!records.empty()) {
    warn_of_conflicts(merge_into_cache(settings, records, /*replace_records=*/true));
  }
  std::vector<Spec> specs;
  for (const NamedSpec& layer : layers) {
    add_if_new(specs, layer.spec);
    for (const codegen::Target& target : targets) {
      builder.add_plan(layer.spec, layer.max_tokens, target);
      if (!options.no_extras) add_extras(builder, layer, target);
    }
  }
  print_build_report(options, settings, targets, specs.size(), builder.build());
  return 0;
}

}  // namespace moejit::cli
