// Seeded random specs, token counts and tiles.
#include <gtest/gtest.h>

#include <random>

#include "codegen/spec.hpp"
#include "tests/cases/table.hpp"

namespace moejit::cases {
namespace {

constexpr int tile_changes = 24;

class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}
  int between(int least, int most) { return least + static_cast<int>(random_() % (most - least + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class Enum>
  Enum up_to(Enum last) {
    return static_cast<Enum>(between(0, static_cast<int>(last)));
  }

 private:
  std::mt19937 random_;
};

Spec with_any_options(Dice& dice, Spec spec, WeightFormat format, codegen::Family family) {
  spec.group_size = std::array{0, 32, 64, 128}[dice.between(0, 3)];
  spec.zero_points = dice.one_in(2);
  spec.scale_dtype = dice.one_in(2) ? DType::bf16 : DType::fp16;
  spec.act_order = family != codegen::Family::few && dice.one_in(3);
  spec.static_scales = dice.one_in(3);
  spec.quantized_input = family != codegen::Family::few && dice.one_in(3);
  spec.smoothing = dice.one_in(2);
  return with_format(spec, format);
}

Spec any_spec(Dice& dice, codegen::Family family) {
  Spec spec{.experts = dice.between(1, 40),
            .top_k = dice.between(1, 6),
            .hidden = 8 * dice.between(8, 50),
            .intermediate = 8 * dice.between(4, 36),
            .dtype = dice.one_in(2) ? DType::bf16 : DType::fp16,
            .router = dice.up_to(Router::sparsemixer),
            .renormalize = dice.one_in(2),
            .routed_scale = dice.one_in(2) ? 1 : 2.5F,
            .jitter = 0.0123F,  // No two 16-bit logits lie exactly this far apart, where rounding would decide
            .hash_routing = dice.one_in(10),
            .activation = dice.up_to(Activation::silu),
            .interleaved = dice.one_in(3),
            .transposed = dice.one_in(3),
            .gate_up_bias = dice.one_in(3),
            .down_bias = dice.one_in(3),
            .shared_intermediate = dice.one_in(2) ? 0 : 8 * dice.between(1, 40),
            .shared_gate = dice.one_in(3),
            .local_experts = dice.one_in(3) ? dice.between(1, 20) : 0,
            .expert_map = dice.one_in(5)};
  if (spec.activation >= Activation::swiglu_oai && spec.activation <= Activation::swiglu_step)
    spec.activation_limit = 2;
  if (spec.router == Router::softmax_group_max || spec.router == Router::sigmoid_grouped) {
    spec.groups = dice.between(1, 5);
    spec.top_groups = dice.between(1, spec.groups);
    spec.experts = spec.groups * dice.between(2, 9);
  }
  if (spec.router == Router::sigmoid_on_input && family == codegen::Family::few) spec.top_k = 1;
  if (!spec.expert_map) spec.first_expert = dice.between(0, spec.local_experts);
  if (family != codegen::Family::few && dice.one_in(4)) {
    spec.layout = dice.one_in(2) ? Layout::sorted : Layout::batched;
    spec.top_k = 1;
  }
  return spec;
}

/// Every other case is quantised, and the formats take turns.
WeightFormat format_of(int seed) {
  return seed / 10 % 2 == seed % 2 ? WeightFormat::native : quantized_formats[seed / 2 % quantized_formats.size()];
}

Spec as_any_gemm(Dice& dice, Spec spec, codegen::Family family) {
  const Spec layer;
  spec.gemm_only = true;
  spec.router = layer.router;
  spec.routed_scale = layer.routed_scale;
  spec.groups = spec.top_groups = 1;
  spec.hash_routing = spec.down_bias = spec.shared_gate = false;
  spec.shared_intermediate = 0;
  if (dice.one_in(3)) return spec;
  spec.activation = Activation::none;
  spec.activation_limit = layer.activation_limit;
  spec.interleaved = false;
  if (!codegen::packing_of(spec).is_integer()) return spec;
  spec.weight_layout = dice.up_to(WeightLayout::wna16);
  if (spec.weight_layout != WeightLayout::own) {
    const int unit = std::max(spec.weight_layout == WeightLayout::marlin ? 64 : 32, spec.group_size);
    spec.hidden = codegen::ceil_div(spec.hidden, unit) * unit;
  }
  if (spec.weight_layout == WeightLayout::marlin) {
    spec.intermediate = codegen::ceil_div(spec.intermediate, 64) * 64;
    spec.indexed_groups = spec.act_order && family == codegen::Family::stream && dice.one_in(2);
  }
  return spec;
}

Spec buildable_spec(Dice& dice, WeightFormat format, codegen::Family family, bool gemm_only) {
  while (true) {
    Spec spec = with_any_options(dice, any_spec(dice, family), format, family);
    if (gemm_only) spec = as_any_gemm(dice, spec, family);
    try {
      codegen::check_buildable(spec, 1);
      return spec;
    } catch (const Failure&) {  // Draw again
    }
  }
}

/// Wanders from a candidate to a config that is legal, but that the tuner may never try.
codegen::Config nearby_config(Dice& dice, const Layer& layer, int range) {
  codegen::Config config = layer.program.config;
  for (int change = 0; change < tile_changes; ++change) {
    codegen::Config next = config;
    codegen::Tile& tile = next.family == codegen::Family::wgmma || dice.one_in(2) ? next.up : next.down;
    const std::array fields{&next.tokens, &tile.rows, &tile.depth, &tile.stages, &tile.warps};
    int& field = *fields[dice.between(0, fields.size() - 1)];
    field = std::array{field / 2, field * 2, field - 1, field + 1, field - 8, field + 8}[dice.between(0, 5)];
    if (next.family == codegen::Family::wgmma) {
      next.up.warps = next.up.rows / 32;
      next.down = next.up;
    }
    if (next.family != codegen::Family::stream) next.paired ^= dice.one_in(4);
    if (!codegen::why_illegal(layer.program.spec, layer.program.target, next, range)) config = next;
  }
  return config;
}

std::vector<Layer> random_layer(int seed, WeightFormat format, bool gemm_only, const codegen::Target& target,
                                const Kernels& kernels) {
  Dice dice(seed);
  const Spec spec = buildable_spec(dice, format, kernels.family, gemm_only);
  const int tokens = kernels.family == codegen::Family::few ? dice.between(1, 16) : dice.between(40, 200);
  Layer layer = make_layer(spec, target, kernels, tokens, dice.between(0, 1000));
  if (dice.one_in(2)) {
    const int range = range_for(spec, kernels.family, layer.max_tokens);
    layer.program = codegen::generate(spec, layer.program.target, nearby_config(dice, layer, range), range);
  }
  return {layer};
}

void check_random_calls(int seed, const Layer& layer) {
  std::string fields;
  codegen::for_each_field(layer.program.spec, [&]<class T>(const char* name, const T& value) {
    if constexpr (std::is_enum_v<T>) {
      fields += fmt::format("{}={} ", name, codegen::name_of(value));
    } else if (value != T{}) {
      fields += fmt::format("{}={} ", name, value);
    }
  });
  SCOPED_TRACE(fields);
  if (layer.program.spec.gemm_only) return check_gemm(layer);
  Dice dice(-seed);
  for (const int tokens : {layer.max_tokens, dice.between(1, layer.max_tokens)}) {
    layer.check(layer.call(tokens, {.seed = static_cast<std::uint64_t>(seed),
                                    .floats = static_cast<DType>(dice.between(0, 2)),
                                    .integers = dice.one_in(2) ? DType::int32 : DType::int64,
                                    .supplied_ids = dice.one_in(3),
                                    .padded = dice.one_in(2),
                                    .residual = dice.one_in(3)}));
  }
  check_quantizing_closely(layer);
}

}  // namespace

void add_random_cases(Table& table) {
  const char* asked = std::getenv("MOEJIT_TEST_RANDOM_CASES");
  const int count = asked != nullptr ? std::stoi(asked) : table.is_sample ? 20 : 30;
  const auto add = [&](int seed, const Kernels& kernels, WeightFormat format, bool gemm_only) {
    table.cases.push_back(
        {fmt::format("{}Random{}", gemm_only ? "Gemm" : "", seed), kernels,
         [=](const codegen::Target& target) { return random_layer(seed, format, gemm_only, target, kernels); },
         [=](const std::vector<Layer>& layers) { check_random_calls(seed, layers.front()); }, format});
  };
  constexpr std::array turns{few, stream, wgmma, portable_stream, wgmma, few, stream, wgmma, stream, portable_few};
  for (int seed = 0; seed < count; ++seed) {
    add(seed, turns[seed % turns.size()], format_of(seed), false);
  }
  for (int seed = 0; seed < (table.is_sample && asked == nullptr ? 0 : count); ++seed) {
    // Integer weights have three layouts, and so more turns.
    const WeightFormat integer = seed / 6 % 2 == 0 ? WeightFormat::int4 : WeightFormat::int8;
    add(seed, sorting_families[seed / 3 % 2], seed % 3 == 0 ? integer : format_of(seed), true);
  }
}

}  // namespace moejit::cases
