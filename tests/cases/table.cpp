#include "tests/cases/table.hpp"

#include <gtest/gtest.h>

#include "codegen/choice.hpp"
#include "codegen/spec.hpp"

namespace moejit::cases {
namespace {

constexpr int largest_tuned_count = 16384;

class CaseTest : public testing::Test {
 public:
  CaseTest(const Case& test, void (*run)(const Case&)) : test_(test), run_(run) {}
  void TestBody() override { run_(test_); }

 private:
  const Case& test_;
  void (*run_)(const Case&);
};

}  // namespace

int range_for(const Spec& spec, codegen::Family family, int tokens) {
  const bool quantizes = family == codegen::Family::wgmma && codegen::is_bytewise(spec);
  return quantizes ? std::max(tokens, largest_tuned_count) : tokens;
}

std::vector<codegen::Config> configs_of(const Spec& spec, const codegen::Target& target, codegen::Family family,
                                        int tokens) {
  std::vector<int> ranges = codegen::token_ranges(std::max(tokens, largest_tuned_count));
  std::ranges::rotate(ranges, std::ranges::lower_bound(ranges, tokens));
  std::vector<codegen::Config> configs;
  for (const int range : ranges) {
    for (const codegen::Config& config : codegen::candidate_configs(spec, target, range)) {
      if (config.family != family || std::ranges::count(configs, config) > 0) continue;
      if (!codegen::why_illegal(spec, target, config, range_for(spec, family, tokens))) configs.push_back(config);
    }
  }
  return configs;
}

Layer make_layer(const Spec& spec, codegen::Target target, const Kernels& kernels, int tokens,
                 std::size_t config_index) {
  target.portable = kernels.portable;
  if (kernels.family == codegen::Family::few) {
    const std::vector<int> ranges = codegen::token_ranges(tokens);
    for (auto range = ranges.rbegin(); range != ranges.rend(); ++range) {
      tokens = std::min(tokens, *range);
      if (!configs_of(spec, target, kernels.family, tokens).empty()) break;
    }
  }
  const std::vector<codegen::Config> configs = configs_of(spec, target, kernels.family, tokens);
  if (configs.empty()) throw Failure(Fault::unsupported, "no {} candidate serves {} tokens", kernels.name, tokens);
  return {
      codegen::generate(spec, target, configs[config_index % configs.size()], range_for(spec, kernels.family, tokens)),
      tokens};
}

std::vector<Layer> default_layers(const codegen::Target& target, WeightFormat format) {
  const Spec spec = with_format({.experts = 8, .top_k = 2, .hidden = 328, .intermediate = 232}, format);
  constexpr int max_tokens = 257;
  std::vector<Layer> layers;
  for (const int tokens : codegen::token_ranges(max_tokens)) {
    layers.push_back({codegen::generate(spec, target, codegen::default_config(spec, target, tokens), tokens),
                      std::min(tokens, max_tokens)});
  }
  return layers;
}

std::string Case::name() const {
  return format == WeightFormat::native ? kernels.name : fmt::format("{}_{}", kernels.name, codegen::name_of(format));
}

void Table::add(const std::string& suite, const Spec& spec, int max_tokens, const std::vector<Kernels>& kernels,
                const std::function<void(const Layer&)>& check, std::size_t config_index) {
  for (const Kernels& these : kernels) {
    cases.push_back({suite, these,
                     [=](const codegen::Target& target) {
                       return std::vector{make_layer(spec, target, these, max_tokens, config_index)};
                     },
                     [check](const std::vector<Layer>& layers) { check(layers.front()); }, spec.weights});
  }
}

Table common_table(bool is_sample) {
  Table table{is_sample};
  add_basic_cases(table);
  add_feature_cases(table);
  add_format_cases(table);
  add_failure_cases(table);
  add_shard_cases(table);
  add_gemm_cases(table);
  add_random_cases(table);
  return table;
}

void register_tests(const Table& table, void (*run)(const Case&)) {
  for (const Case& test : table.cases) {
    testing::RegisterTest(test.suite.c_str(), test.name().c_str(), nullptr, nullptr, __FILE__, __LINE__,
                          [&test, run]() -> testing::Test* { return new CaseTest(test, run); });
  }
}

void run_on(Machine& machine, const codegen::Target& target, const Case& test) {
  std::vector<Layer> layers = test.layers(target);
  for (Layer& layer : layers) layer.machine = &machine;
  test.check(layers);
}

}  // namespace moejit::cases
