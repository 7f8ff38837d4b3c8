// The one table of cases that the simulator and the GPU both run.
#pragma once

#include <string>

#include "tests/cases/layer.hpp"

namespace moejit::cases {

/// A kernel family on one kind of target.
struct Kernels {
  const char* name;
  codegen::Family family;
  bool portable;
};
inline constexpr Kernels few{"few", codegen::Family::few, false};
inline constexpr Kernels stream{"stream", codegen::Family::stream, false};
inline constexpr Kernels wgmma{"wgmma", codegen::Family::wgmma, false};
inline constexpr Kernels portable_few{"portable_few", codegen::Family::few, true};
inline constexpr Kernels portable_stream{"portable_stream", codegen::Family::stream, true};

inline const std::vector each_family{few, stream, wgmma};
inline const std::vector each_family_and_target{few, stream, wgmma, portable_few, portable_stream};
inline const std::vector sorting_families{stream, wgmma};

/// The token range to generate for. A plan keeps 8-bit activations out of small ranges, but the cases run those kernels
/// at every size, on data whose rounding is under control.
[[nodiscard]] int range_for(const Spec& spec, codegen::Family family, int tokens);

/// The tuner's candidates of this family that are legal for `tokens`, those meant for that count first.
[[nodiscard]] std::vector<codegen::Config> configs_of(const Spec& spec, const codegen::Target& target,
                                                      codegen::Family family, int tokens);

/// With one of `configs_of`, counted round. The few-token family gets as many of `tokens` as it can serve.
[[nodiscard]] Layer make_layer(const Spec& spec, codegen::Target target, const Kernels& kernels, int tokens,
                               std::size_t config_index = 0);

/// What a plan for 257 tokens has when nothing is tuned: one layer for each token range.
[[nodiscard]] std::vector<Layer> default_layers(const codegen::Target& target, WeightFormat format);

/// It names its layers apart from using them, so that all cases' kernels can be compiled at once.
struct Case {
  std::string suite;
  Kernels kernels;
  std::function<std::vector<Layer>(const codegen::Target&)> layers;
  std::function<void(const std::vector<Layer>&)> check;
  WeightFormat format = WeightFormat::native;

  /// The kernels' name, and the format's if it is quantised.
  [[nodiscard]] std::string name() const;
};

struct Table {
  bool is_sample = false;  ///< The simulator has time for only some of the combinations
  std::vector<Case> cases{};

  /// One case for each of `kernels`, with one layer.
  void add(const std::string& suite, const Spec& spec, int max_tokens, const std::vector<Kernels>& kernels,
           const std::function<void(const Layer&)>& check, std::size_t config_index = 0);
};

inline constexpr Spec plain{.experts = 8, .top_k = 2, .hidden = 128, .intermediate = 128};
inline constexpr int plain_tokens = 300;

inline constexpr std::array quantized_formats{
    WeightFormat::fp8_tensor, WeightFormat::fp8_channel, WeightFormat::fp8_block, WeightFormat::int8,
    WeightFormat::int8_w8a8,  WeightFormat::int4,        WeightFormat::mxfp4,     WeightFormat::nvfp4};

/// Drops the features that the format cannot have, and widens the layer as far as it must.
[[nodiscard]] Spec with_format(Spec spec, WeightFormat format);

void check_bad_rows_harm_only_themselves(const Layer& layer);
void check_bits_ignore_stale_buffers(const Layer& layer);
/// For 4 softmax experts, top 2, with a routed scale of 2.5.
void check_routed_scale(const Layer& layer);
/// For swiglu_clamp with a limit of 10.
void check_clamp(const Layer& layer);
/// Holds kernels that quantise their activations to the 16-bit tolerance. It passes over other kernels, and over
/// activations that clamp or saturate.
void check_quantizing_closely(const Layer& layer);
/// A GEMM alone, called in every way that its layout has.
void check_gemm(const Layer& layer);

void add_basic_cases(Table& table);
void add_feature_cases(Table& table);
void add_format_cases(Table& table);
void add_failure_cases(Table& table);
void add_shard_cases(Table& table);
void add_gemm_cases(Table& table);
void add_random_cases(Table& table);
[[nodiscard]] Table common_table(bool is_sample);

/// Makes each case the test SUITE.NAME. The table must outlive the tests.
void register_tests(const Table& table, void (*run)(const Case&));
void run_on(Machine& machine, const codegen::Target& target, const Case& test);

}  // namespace moejit::cases
