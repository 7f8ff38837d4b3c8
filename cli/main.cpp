// Binds the command line to the commands. CLI11 is slow to compile, so no other file includes it.
#include <CLI/CLI.hpp>
#include <cstdio>
#include <memory>

#include "cli/commands.hpp"
#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "runtime/spec_text.hpp"

namespace moejit::cli {
namespace {

constexpr int failure_status = 1;
constexpr int usage_status = 2;

/// A subcommand with `--json`, and the options that it will be called with.
template <class Options>
std::pair<CLI::App&, Options&> add_command(CLI::App& app, const std::string& name, const std::string& summary,
                                           int (*function)(const Options&)) {
  const auto options = std::make_shared<Options>();
  CLI::App& command = *app.add_subcommand(name, summary);
  command.add_flag("--json", options->json, "Report as JSON");
  command.callback([options, function] {
    if (const int status = function(*options); status != 0) throw CLI::RuntimeError(status);
  });
  return {command, *options};
}

template <class T>
CLI::Option* add_field(CLI::App& command, const std::string& field, std::map<std::string, std::string>& fields) {
  const std::string flag = runtime::flag_of(field);
  if constexpr (std::is_same_v<T, bool>) {
    return command.add_flag_function(
        fmt::format("{},!--no-{}", flag, flag.substr(2)),
        [&fields, field](std::int64_t count) { fields[field] = fmt::to_string(count > 0); });
  }
  std::string choices = fmt::to_string(fmt::join(codegen::names<T>, ", "));
  if (field == "dtype" || field == "scale_dtype") choices = "bf16, fp16";
  if (field == "weights") choices = "bf16, fp16, " + choices;
  const auto store = [&fields, field](const std::string& text) { fields[field] = text; };
  return command.add_option_function<std::string>(flag, store, choices)
      ->type_name(std::is_enum_v<T> ? "NAME" : "NUMBER");
}

/// `Ranks` is one count or a list of them.
template <class Ranks>
void add_models(CLI::App& command, ModelOptions& model, int most_models, Ranks& tp, Ranks& ep) {
  const std::string how_many = most_models > 1 ? "Any number" : "One";
  command
      .add_option("MODEL", model.names,
                  how_many + " of: a preset, a config.json or its folder. With none, give the layer's flags")
      ->expected(1, most_models)
      ->allow_extra_args(most_models > 1);
  const std::string sharding = "Sharding";
  const std::string which = "Which of them; by default all for build and tune, and otherwise 0";
  for (CLI::Option* ranks :
       {command.add_option("--tp", tp, "Tensor-parallel ranks, which slice each expert"),
        command.add_option("--ep", ep, "Expert-parallel ranks, which each take a range of experts")}) {
    ranks->group(sharding);
    if (most_models > 1) ranks->delimiter(',')->allow_extra_args(false)->type_name("INT,INT");
  }
  command.add_option("--tp-rank", model.shard.tp_rank, which)
      ->each([&model](const std::string&) { model.names_tp_rank = true; })
      ->group(sharding);
  command.add_option("--ep-rank", model.shard.ep_rank, which)
      ->each([&model](const std::string&) { model.names_ep_rank = true; })
      ->group(sharding);
  const Spec spec;
  codegen::for_each_field(spec, [&]<class T>(std::string_view field, const T&) {
    add_field<T>(command, std::string(field), model.fields)
        ->group("The layer (each replaces MODEL's value; see docs/spec.md)");
  });
  command.footer(fmt::format("Presets: {}", fmt::join(models::preset_names(), ", ")));
}

void add_model(CLI::App& command, ModelOptions& model) {
  add_models(command, model, /*most_models=*/1, model.shard.tp, model.shard.ep);
}

void add_model_set(CLI::App& command, ModelSet& models) {
  add_models(command, models.model, /*most_models=*/256, models.tp, models.ep);
  command.add_option("--max-tokens", models.max_tokens, "The most tokens in a call")->capture_default_str();
}

void add_portable(CLI::App& command, bool& portable) {
  command.add_flag("--portable", portable, "Use only the kernels that run on every GPU from sm_80");
}

void add_cache_folder(CLI::App& command, std::string& folder) {
  command.add_option("--cache", folder, "The writable cache, in place of MOEJIT_CACHE_DIR")
      ->type_name("DIR")
      // An unset shell variable must not prune or fill the default cache.
      ->check(
          [](const std::string& name) { return name.empty() ? "it is empty; name a folder, or leave it out" : ""; });
}

void add_kernel_options(CLI::App& command, KernelOptions& kernels) {
  add_cache_folder(command, kernels.cache);
  command.add_flag("--no-compile", kernels.no_compile, "Fail if a kernel is not in the cache");
  add_portable(command, kernels.portable);
}

void add_describe(CLI::App& app) {
  auto [command, options] = add_command(app, "describe", "Print a model's distinct MoE layers", describe);
  add_model(command, options.model);
}

void add_source(CLI::App& app) {
  auto [command, options] = add_command(app, "source", "Print the generated CUDA source", source);
  add_model(command, options.model);
  command.add_option("--arch", options.arch, "The GPU architecture, such as sm_80 or sm_90a")->required();
  command.add_option("--tokens", options.tokens, "The token count")->required();
  command.add_option("--config", options.config, "A kernel config, in place of the default");
  add_portable(command, options.portable);
}

void add_build(CLI::App& app) {
  auto [command, options] = add_command(app, "build", "Compile models' kernels into the cache, without a GPU", build);
  add_model_set(command, options.models);
  command.add_option("--arch", options.architectures, "GPU architectures, such as sm_80,sm_90a")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--records", options.records, "Import these tuning records, and build their layers; repeatable")
      ->type_name("PATH")
      ->allow_extra_args(false);
  command.add_flag("--no-extras", options.no_extras, "Only each layer's own plan: no ops, grouped GEMMs or import");
  command.add_option("--op", options.op, "Only this stand-alone op, for the layer's flags")->type_name("NAME");
  add_kernel_options(command, options.kernels);
}

void add_cache(CLI::App& app) {
  CLI::App& parent = *app.add_subcommand("cache", "List, verify, prune, export or import a cache");
  parent.require_subcommand(1);
  const auto add = [&](const std::string& name, const std::string& summary, int (*function)(const CacheOptions&)) {
    const auto added = add_command(parent, name, summary, function);
    add_cache_folder(added.first, added.second.cache);
    return added;
  };
  add("list", "Print the kernels and records of the writable and read-only caches", list_cache);
  add("verify", "Check the kernels and records of the writable and read-only caches", verify_cache);
  auto [prune, pruning] = add("prune", "Remove damaged kernels, and the oldest down to the size limit", prune_cache);
  prune.add_option("--limit", pruning.limit, "Such as 500MB, in place of MOEJIT_CACHE_LIMIT")->type_name("SIZE");
  auto [pack, packing] = add("export", "Write the writable and read-only caches as one bundle", export_cache);
  pack.add_option("FILE", packing.file, "Such as kernels.tar.gz")->required();
  auto [merge, merging] = add("import", "Check a bundle or records, and add them to the cache", import_cache);
  merge.add_option("PATH", merging.file, "A bundle, a record's .json file, or a folder of records")->required();
  merge.add_flag("--replace-records", merging.replace_records, "Set aside the cache's own records where they differ");
}

void add_first_use(CLI::App& command, FirstUseOptions& first_use) {
  command.add_flag_function(
      "--tune,!--no-tune", [&first_use](std::int64_t count) { first_use.tune = count > 0; },
      "Whether to search where there is no tuning record, in place of MOEJIT_TUNE");
  command.add_option("--budget", first_use.budget, "Seconds for that search");
}

void add_routing(CLI::App& command, RoutingOptions& options) {
  command.add_flag("--skew", options.skewed, "Make some experts far more popular");
  command.add_option("--blocks", options.block_rows,
                     "With --gemm-only: list the slots in blocks of so many, in place of ids");
  command.add_option("--choices", options.choices,
                     "Sorted and batched layouts: the rows come from tokens that each chose so many experts");
}

void add_run(CLI::App& app) {
  auto [command, options] = add_command(app, "run", "Run a layer on random data, check it and time it", run);
  add_model(command, options.model);
  command.add_option("--tokens", options.tokens, "The token count")
      ->required()
      ->check(CLI::Range(1, codegen::max_plan_tokens));
  command.add_option("--max-tokens", options.max_tokens, "The plan's limit; --tokens by default");
  command.add_option("--repeats", options.repeats, "Runs that must give identical bits; 100, or 10 of a large output")
      ->check(CLI::Range(0, 1000000));
  command.add_flag("--check-only", options.check_only, "Time nothing, as suits a sanitizer");
  add_routing(command, options.routing);
  add_first_use(command, options.first_use);
  add_kernel_options(command, options.kernels);
}

void add_tune(CLI::App& app) {
  auto [command, options] = add_command(app, "tune", "Search for the fastest kernels and store them", tune);
  add_model_set(command, options.models);
  command.add_option("--budget", options.budget,
                     "Seconds for the whole command; by default 60 for each distinct layer");
  command
      .add_option("--histogram", options.histogram, "Time the routing in this CSV file, with columns expert and count")
      ->type_name("FILE");
  command.add_flag("--extras,!--no-extras", options.extras, "Also tune the routed experts alone and the grouped GEMMs");
  command.add_flag("--quick", options.quick, "Time the defaults against only their likeliest rivals");
  command.add_flag("--exhaustive", options.exhaustive, "Then time a whole grid of configs, and compare")
      ->excludes("--quick");
  add_cache_folder(command, options.kernels.cache);
  add_portable(command, options.kernels.portable);
}

void add_bench(CLI::App& app) {
  auto [command, options] = add_command(app, "bench", "Check and time a model or a suite of layers", bench);
  add_model(command, options.model);
  CLI::Option* suite = command.add_option("--suite", options.suite, "A CSV file with a layer and a token count a row");
  command.add_option("--layer", options.layers, "Only the suite's rows with these names")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->needs(suite);
  command.add_option("--as-weights", options.as_weights, "Run the suite's chosen rows in this format instead")
      ->type_name("NAME")
      ->needs(suite);
  command.add_option("--tokens", options.tokens, "Token counts, such as 1,16,256; with a suite, only those rows")
      ->delimiter(',')
      ->check(CLI::Range(1, codegen::max_plan_tokens))
      ->allow_extra_args(false);
  command.add_option("--config", options.configs, "Time this config, 'default' or each line of @FILE; repeatable")
      ->allow_extra_args(false);
  command
      .add_option("--variant", options.variants,
                  "Also time each row with these fields changed, in turns with the plain row")
      ->type_name("FIELD=VALUE[,FIELD=VALUE]")
      ->allow_extra_args(false);
  command.add_flag("--candidates", options.candidates, "Time every candidate that tuning starts from");
  command.add_flag("--profile-steps", options.profile_steps, "Also give the time that each launch adds");
  command.add_flag("--csv", options.csv, "Report as CSV")->excludes("--json");
  add_routing(command, options.routing);
  add_first_use(command, options.first_use);
  add_kernel_options(command, options.kernels);
}

/// CLI11 would read a padded number, such as rank 010, as octal.
void drop_leading_zeros(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    if (!option->get_type_name().starts_with("INT")) continue;
    option->transform(
        [](std::string text) { return text.erase(0, std::min(text.find_first_not_of('0'), text.size() - 1)); });
  }
  for (CLI::App* inner : command.get_subcommands({})) drop_leading_zeros(*inner);
}

int dispatch(int argc, char** argv) {
  CLI::App app("Generates, compiles, tunes and caches Mixture-of-Experts kernels.", "moejit");
  app.set_version_flag("--version", "moejit " MOEJIT_VERSION_TEXT);
  app.require_subcommand(0, 1);
  add_describe(app);
  add_source(app);
  add_build(app);
  add_cache(app);
  add_run(app);
  add_tune(app);
  add_bench(app);
  drop_leading_zeros(app);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command");
  } catch (const CLI::RuntimeError& status) {
    return status.get_exit_code();
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : usage_status;
  }
  if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "cannot write the report");
  return 0;
}

}  // namespace
}  // namespace moejit::cli

int main(int argc, char** argv) {
  try {
    return moejit::cli::dispatch(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "moejit: %s\n", error.what());
    return moejit::cli::failure_status;
  }
}
