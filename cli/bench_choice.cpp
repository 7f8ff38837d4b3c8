#include "cli/bench_choice.hpp"

#include <algorithm>
#include <sstream>

#include "cli/csv.hpp"
#include "codegen/choice.hpp"
#include "codegen/spec.hpp"

namespace moejit::cli {
namespace {

bool same_name(const std::string& one, std::string_view other) {
  return models::lower_case(one) == models::lower_case(std::string(other));
}

std::vector<SuiteRow> model_rows(const BenchOptions& options) {
  const std::vector<int> usual = {1, 4, 16, 64, 256, 1024, 4096, 16384};
  const models::Model model = resolve(options.model).front();
  std::vector<SuiteRow> rows;
  for (std::size_t i = 0; i < model.layers.size(); ++i) {
    const Spec& spec = model.layers[i].spec;
    for (const int tokens : options.tokens.empty() ? usual : options.tokens) {
      codegen::check_buildable(spec, tokens);
      if (options.tokens.empty() && spec.layout == Layout::batched && tokens < codegen::local_experts(spec)) continue;
      rows.push_back({.layer = layer_name(model, i), .spec = spec, .tokens = tokens});
    }
  }
  return rows;
}

std::vector<SuiteRow> suite_rows(const BenchOptions& options) {
  auto fields = options.model.fields;
  const auto weights = fields.extract("weights");
  const auto dtype = fields.extract("dtype");
  if (!options.model.names.empty() || !fields.empty() || options.model.shard.tp != 1 || options.model.shard.ep != 1) {
    throw Failure(Fault::invalid_argument,
                  "--suite takes each layer from its row; drop MODEL and every layer flag but --weights and --dtype");
  }
  std::vector<SuiteRow> rows = read_suite(options.suite);
  for (const std::string& layer : options.layers) {
    if (std::ranges::any_of(rows, [&](const SuiteRow& row) { return same_name(layer, row.layer); })) continue;
    throw Failure(Fault::invalid_argument, "--layer is '{}'; use a name from the layer column of {}", layer,
                  options.suite);
  }
  std::erase_if(rows, [&](const SuiteRow& row) {
    const auto is_its_layer = [&](const std::string& layer) { return same_name(layer, row.layer); };
    return (!options.layers.empty() && std::ranges::none_of(options.layers, is_its_layer)) ||
           (!options.tokens.empty() && std::ranges::count(options.tokens, row.tokens) == 0) ||
           (weights && !same_name(weights.mapped(), codegen::weights_name(row.spec)));
  });
  if (rows.empty()) {
    throw Failure(Fault::invalid_argument, "no row of {} has the --layer, --weights and --tokens that were given",
                  options.suite);
  }
  for (SuiteRow& row : rows) {
    if (!options.as_weights.empty()) {
      set_weights(row.spec, "--as-weights", options.as_weights);
      // The row's times are another format's.
      row.best_peer_us.reset();
      row.other_cells.clear();
    }
    if (dtype) row.spec.dtype = codegen::parse_name<DType>("--dtype", dtype.mapped());
    codegen::check_spec(row.spec);
    // The recorded figures are for uniform routing.
    if (options.routing.skewed) row.best_peer_us.reset();
  }
  return rows;
}

BenchOptions with_variant(BenchOptions options, const std::string& variant) {
  std::istringstream settings(variant);
  for (std::string setting; std::getline(settings, setting, ',');) {
    const std::size_t equals = setting.find('=');
    const std::string field = setting.substr(0, equals);
    bool known = false;
    const Spec any;
    codegen::for_each_field(any, [&](std::string_view name, const auto& /*value*/) { known |= name == field; });
    if (!known || equals == std::string::npos) {
      throw Failure(Fault::invalid_argument, "--variant has '{}'; write a Spec's field and value, as in dtype=fp16",
                    setting);
    }
    options.model.fields[field] = setting.substr(equals + 1);
  }
  return options;
}

std::optional<codegen::Config> parse_named(const std::string& text) {
  if (text == "default") return std::nullopt;
  if (auto config = codegen::parse_config(text)) return config;
  throw Failure(Fault::invalid_argument,
                "the config is '{}'; use 'default', or one as `bench --candidates` prints them", text);
}

}  // namespace

std::vector<std::vector<SuiteRow>> choose_rows(const BenchOptions& options) {
  const auto rows_of = [](const BenchOptions& given) {
    return given.suite.empty() ? model_rows(given) : suite_rows(given);
  };
  std::vector<std::vector<SuiteRow>> versions{rows_of(options)};
  for (const std::string& variant : options.variants) {
    std::vector<SuiteRow>& rows = versions.emplace_back(rows_of(with_variant(options, variant)));
    const auto same_row = [](const SuiteRow& one, const SuiteRow& other) {
      return one.layer == other.layer && one.tokens == other.tokens;
    };
    if (!std::ranges::equal(rows, versions.front(), same_row)) {
      throw Failure(Fault::invalid_argument, "--variant {} changes which rows there are; time it by itself", variant);
    }
    for (SuiteRow& row : rows) row.layer += " " + variant;
  }
  return versions;
}

NamedConfigs read_configs(const std::vector<std::string>& arguments) {
  NamedConfigs configs;
  for (const std::string& argument : arguments) {
    if (!argument.starts_with('@')) {
      configs.push_back(parse_named(argument));
      continue;
    }
    for_each_csv_row(argument.substr(1), max_suite_rows, [&](const Cells& cells) {
      if (cells.front().starts_with('#')) return;
      for (const std::string& cell : cells) configs.push_back(parse_named(cell));
    });
  }
  if (configs.empty() && !arguments.empty()) {
    throw Failure(Fault::invalid_argument, "{} names no config; write one on each line", arguments.front());
  }
  return configs;
}

std::vector<codegen::Program> programs_for(const SuiteRow& row, const codegen::Target& target, NamedConfigs configs,
                                           bool with_candidates) {
  const int range_end = codegen::token_ranges(row.tokens).back();
  if (with_candidates) {
    std::ranges::copy(codegen::candidate_configs(row.spec, target, range_end), std::back_inserter(configs));
  }
  std::vector<codegen::Program> programs;
  for (const std::optional<codegen::Config>& named : configs) {
    const codegen::Config config = named ? *named : codegen::default_config(row.spec, target, range_end);
    if (std::ranges::count(programs, config, &codegen::Program::config) > 0) continue;
    const int tokens = codegen::why_illegal(row.spec, target, config, range_end) ? row.tokens : range_end;
    if (!codegen::why_illegal(row.spec, target, config, tokens)) {
      programs.push_back(codegen::generate(row.spec, target, config, tokens));
    }
  }
  return programs;
}

}  // namespace moejit::cli
