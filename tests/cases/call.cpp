#include "tests/cases/call.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "codegen/spec.hpp"
#include "reference/number.hpp"
#include "tests/cases/foreign_weights.hpp"
#include "tests/cases/weights.hpp"

namespace moejit::cases {
namespace {

constexpr int vocabulary = 50;

class Generator {
 public:
  explicit Generator(std::uint64_t seed) : random_(seed) {}

  Tensor normal(DType type, int rows, int columns, double deviation, double mean = 0, int padding = 0) {
    std::normal_distribution<> distribution(mean, deviation);
    std::vector<double> values(std::min(4096, 4 * rows * columns + 1));
    for (double& value : values) value = distribution(random_);
    Tensor tensor(type, rows, columns, padding);
    tensor.fill_from(values, random_());
    return tensor;
  }

  /// Each row has distinct values from [0, limit).
  Tensor distinct(DType type, int rows, int columns, int limit, int padding = 0) {
    Tensor tensor(type, rows, columns, padding);
    std::vector<double> values(limit);
    std::iota(values.begin(), values.end(), 0);
    for (int row = 0; row < rows; ++row) {
      std::ranges::shuffle(values, random_);
      tensor.set_row(row, values);
    }
    return tensor;
  }

  Tensor counts(int experts, int most) {
    Tensor tensor(DType::int32, 1, experts);
    tensor.fill([&](int, int) { return std::uniform_int_distribution(0, most)(random_); });
    return tensor;
  }

 private:
  std::mt19937_64 random_;
};

void add_experts(Call& call, const Form& form, Generator& random) {
  const Spec& spec = call.spec;
  const auto matrices = [&](int count, int outputs, int inputs, double scale, bool transposed) {
    return random.normal(spec.dtype, count * (transposed ? inputs : outputs), transposed ? outputs : inputs,
                         scale / std::sqrt(inputs));
  };
  const int experts = codegen::local_experts(spec);
  const int halves = codegen::is_gated(spec) ? 2 : 1;
  const double gain = form.gain;
  if (spec.weights == WeightFormat::native) {
    call.gate_up = matrices(experts, halves * spec.intermediate, spec.hidden, gain, spec.transposed);
    if (!spec.gemm_only) call.down = matrices(experts, spec.hidden, spec.intermediate, 1 / gain, spec.transposed);
  } else if (spec.weight_layout == WeightLayout::own) {
    randomize_quantized_weights(call, form);
  } else {
    return ForeignWeights(spec, form).store(call);
  }
  if (spec.gate_up_bias) call.gate_up_bias = random.normal(spec.dtype, experts, halves * spec.intermediate, 0.5);
  if (spec.down_bias) call.down_bias = random.normal(spec.dtype, experts, spec.hidden, 0.5);
  if (spec.shared_intermediate > 0 && spec.weights == WeightFormat::native) {
    call.shared_gate_up = matrices(1, halves * spec.shared_intermediate, spec.hidden, gain, false);
    call.shared_down = matrices(1, spec.hidden, spec.shared_intermediate, 1 / gain, false);
  }
  if (spec.shared_gate) call.shared_gate = matrices(1, 1, spec.hidden, 1 / form.input_size(), false);
}

void add_format_options(Call& call, const Form& form, Generator& random) {
  const Spec& spec = call.spec;
  const int experts = codegen::local_experts(spec);
  if (spec.smoothing) call.smoothing = random.normal(DType::fp32, experts, spec.intermediate, 0.25, 1);
  if (spec.act_order) {
    call.input_order = random.distinct(DType::int32, experts, spec.hidden, spec.hidden);
    call.input_order.set(0, 1, -1);
    call.input_order.set(experts - 1, 2, spec.hidden);
  }
  if (!spec.static_scales) return;
  // Each clamps a few values in a hundred.
  call.input_scale = call.activation_scale = Tensor(DType::fp32, 1, 1);
  call.input_scale.fill_rows({2.1875 * form.input_size() / largest_code(spec)});
  call.activation_scale.fill_rows({form.gain * (codegen::is_gated(spec) ? 2 : 1.5) / largest_code(spec)});
  if (spec.gemm_only) call.activation_scale = {};
}

/// The scale of each `span` columns of each row: the static one, or what takes their peak to the largest code.
Tensor scales_of(const Call& call, const Tensor& values, int span) {
  Tensor scales(DType::fp32, values.rows, codegen::ceil_div(values.columns, span),
                values.stride > values.columns ? 3 : 0);
  scales.fill([&](int row, int block) {
    if (call.spec.static_scales) return call.input_scale.get(0, 0);
    double peak = 0;
    for (int k = block * span; k < std::min((block + 1) * span, values.columns); ++k) {
      peak = std::max(peak, std::abs(values.get(row, k)));
    }
    return peak / largest_code(call.spec);
  });
  return scales;
}

/// With three bits in a scale, each product with an e4m3 code fits bf16.
void move_to_e4m3_grid(const Call& call, Tensor& values) {
  const Tensor scales = scales_of(call, values, device::scale_block);
  values.fill([&](int row, int k) {
    const double scale = with_significant_bits(scales.get(row, k / device::scale_block), 3);
    const double value = values.get(row, k);
    const bool left_to_clamp = call.spec.static_scales && std::abs(value) > reference::largest_e4m3 * scale;
    return left_to_clamp ? value : reference::from_e4m3(reference::to_e4m3(value / scale)) * scale;
  });
}

void add_routing(Call& call, int tokens, const Form& form, Generator& random) {
  const Spec& spec = call.spec;
  const int padding = form.padded ? 3 : 0;
  if (form.supplied_ids) call.weights = random.normal(form.floats, tokens, spec.top_k, 0.1, 0.6, padding);
  if (spec.layout != Layout::tokens) {
    const int experts = codegen::local_experts(spec);
    call.counts = random.counts(experts, (spec.layout == Layout::sorted ? 2 : 1) * tokens / experts);
    return;
  }
  if (spec.expert_map) {
    // The experts that are held elsewhere keep values past the local ones, or get -1.
    call.expert_map = random.distinct(DType::int32, 1, spec.experts, spec.experts);
    call.expert_map.fill([&](int, int id) {
      const double local = call.expert_map.get(0, id);
      return local < codegen::local_experts(spec) || id % 2 == 0 ? local : -1;
    });
  }
  if (form.supplied_ids || spec.gemm_only) {
    call.ids = random.distinct(form.integers, tokens, spec.top_k, spec.experts, padding);
    return;
  }
  call.logits = random.normal(form.floats, tokens, spec.experts, 1, 0, padding);
  call.chosen_ids = Tensor(form.integers, tokens, spec.top_k, padding);
  call.chosen_weights = Tensor(DType::fp32, tokens, spec.top_k, padding);
  if (codegen::uses_selection_bias(spec)) call.selection_bias = random.normal(form.floats, 1, spec.experts, 0.1);
  if (spec.router == Router::gemma4) call.expert_scales = random.normal(form.floats, 1, spec.experts, 0.2, 1);
  if (!spec.hash_routing) return;
  call.token_ids = random.distinct(form.integers, tokens, 1, vocabulary, padding);
  call.hash_table = random.distinct(form.integers, vocabulary, spec.top_k, spec.experts, padding);
}

}  // namespace

Call::Call(const Spec& spec, int tokens, const Form& form) : spec(spec) {
  Generator random(form.seed);
  add_experts(*this, form, random);
  add_format_options(*this, form, random);
  add_routing(*this, tokens, form, random);
  const int padding = form.padded ? 8 : 0;
  Tensor values = random.normal(spec.dtype, tokens, spec.hidden, form.input_size(), 0, padding);
  if (device::is_fp8(codegen::packing_of(spec).format) && !form.rough) move_to_e4m3_grid(*this, values);
  set_input(values);
  if (form.residual && spec.layout == Layout::tokens && !spec.gemm_only)
    residual = random.normal(spec.dtype, tokens, spec.hidden, 0.5, 0, 2 * padding);
  output = Tensor(spec.dtype, reference::output_height(spec, tokens), reference::output_width(spec), 3 * padding);
}

void Call::set_input(const Tensor& values) {
  if (!spec.quantized_input) {
    input = values;
    return;
  }
  const int span = spec.weights == WeightFormat::fp8_block ? device::scale_block : spec.hidden;
  const Tensor row_scales = scales_of(*this, values, span);
  if (!spec.static_scales) input_scales = row_scales;
  input = Tensor(spec.weights == WeightFormat::int8_w8a8 ? DType::int8 : DType::e4m3, values.rows, values.columns,
                 2 * (values.stride - values.columns));
  input.fill([&](int row, int k) { return values.get(row, k) / row_scales.get(row, k / span); });
}

device::Args Call::args(const Place& place) {
  const auto at = [&](const char* name, Tensor& tensor, bool is_output = false) {
    return tensor.bytes.empty() ? nullptr : place(name, tensor, is_output);
  };
  const auto table = [&](const char* name, Tensor& tensor, bool is_output = false) {
    return device::Table{at(name, tensor, is_output), tensor.stride, tensor.type};
  };
  const auto numbers = [&](const char* name, Tensor& tensor, bool is_output = false) {
    return static_cast<device::u16*>(at(name, tensor, is_output));
  };
  const auto floats = [&](const char* name, Tensor& tensor) { return static_cast<const float*>(at(name, tensor)); };
  const auto integers = [&](const char* name, Tensor& tensor) { return static_cast<const int*>(at(name, tensor)); };
  const int groups = group_scales.columns / spec.intermediate;
  const device::Rows written{numbers("output", output, true), output.stride};
  return {.tokens = input.rows,
          .logits = table("logits", logits),
          .ids = table("ids", ids),
          .weights = table("weights", weights),
          .input = {numbers("input", input), input.stride / (spec.quantized_input ? 2 : 1)},
          .output = written,
          .residual = residual_is_output ? written : device::Rows{numbers("residual", residual), residual.stride},
          .gate_up = numbers("gate_up", gate_up),
          .down = numbers("down", down),
          .gate_up_bias = numbers("gate_up_bias", gate_up_bias),
          .down_bias = numbers("down_bias", down_bias),
          .shared_gate_up = numbers("shared_gate_up", shared_gate_up),
          .shared_down = numbers("shared_down", shared_down),
          .shared_gate = numbers("shared_gate", shared_gate),
          .selection_bias = table("selection_bias", selection_bias),
          .expert_scales = table("expert_scales", expert_scales),
          .token_ids = table("token_ids", token_ids),
          .hash_table = table("hash_table", hash_table),
          .vocabulary = hash_table.rows,
          .expert_map = integers("expert_map", expert_map),
          .scales = {floats("gate_up's scales", scales[0]), floats("down's scales", scales[1])},
          .shared_scales = {floats("shared_gate_up's scales", scales[2]), floats("shared_down's scales", scales[3])},
          .input_scale = floats("input_scale", input_scale),
          .activation_scale = floats("activation_scale", activation_scale),
          .input_scales = table("input_scales", input_scales),
          .smoothing = floats("smoothing", smoothing),
          .input_order = integers("input_order", input_order),
          .counts = integers("counts", counts),
          .batch_rows = spec.layout == Layout::batched ? input.rows / codegen::local_experts(spec) : 0,
          .chosen_ids = table("chosen_ids", chosen_ids, true),
          .chosen_weights = table("chosen_weights", chosen_weights, true),
          .blocks = {integers("sorted_slots", sorted_slots), integers("block_experts", block_experts),
                     integers("used_entries", used_entries), sorted_slots.columns, block_rows},
          .output_rows = integers("output_rows", output_rows),
          .group_terms = {numbers("group_scales", group_scales), at("group_zeros", group_zeros),
                          integers("group_index", group_index), groups},
          .output_height = output.rows};
}

device::Args Call::host_args() {
  return args([](const char*, Tensor& tensor, bool) { return tensor.bytes.data(); });
}

std::vector<std::vector<double>> Call::expected(reference::Activations activations) {
  std::vector<int> rows(output.rows);
  std::iota(rows.begin(), rows.end(), 0);
  return reference::output_rows(spec, host_args(), rows, std::memcpy, activations);
}

}  // namespace moejit::cases
