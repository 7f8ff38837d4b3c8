#include "reference/layer.hpp"

#include <map>
#include <numeric>
#include <optional>

#include "codegen/spec.hpp"
#include "reference/formulas.hpp"
#include "reference/matrix.hpp"
#include "reference/number.hpp"

namespace moejit::reference {
namespace {

struct Expert {
  Linear gate_up;
  Linear down;
  std::vector<float> smoothing{};  ///< Empty without any
  std::vector<int> input_order{};  ///< Likewise
};

/// One pass of a row through an expert.
struct Use {
  std::size_t row;  ///< Among the rows that were asked for
  double input_scale;
  double output_scale;
};

/// Expert `index` of tensors that hold experts of one width.
Expert expert_of(const Spec& spec, int width, std::int64_t index, const void* gate_up, const void* down,
                 const device::WeightScales& scales) {
  const auto linear = [&](const codegen::Matrix& shape, const void* data, const float* all_scales) {
    if (data == nullptr) return Linear{};
    return Linear{{spec, shape, static_cast<const device::u8*>(data) + index * codegen::weight_bytes(spec, shape),
                   all_scales + index * codegen::scale_count(spec, shape)}};
  };
  return {linear(codegen::gate_up_matrix(spec, width), gate_up, scales.gate_up),
          linear(codegen::down_matrix(spec, width), down, scales.down)};
}

Weights foreign_weights(const Spec& spec, const device::Args& args, std::int64_t local) {
  const auto after_fields = [&](const void* data, std::int64_t fields) {
    return static_cast<const device::u8*>(data) + local * fields * codegen::packing_of(spec).code_bits() / 8;
  };
  device::GroupTerms terms = args.group_terms;
  const std::int64_t columns = spec.intermediate;
  terms.scales += local * terms.groups * columns * codegen::packing_of(spec).scale_bytes() / 2;
  if (spec.zero_points) terms.zeros = after_fields(terms.zeros, terms.groups * columns);
  if (spec.indexed_groups) terms.index += local * spec.hidden;
  return {spec, codegen::gate_up_matrix(spec, spec.intermediate), after_fields(args.gate_up, columns * spec.hidden),
          spec.weights == WeightFormat::nvfp4 ? args.scales.gate_up + local : nullptr, terms};
}

Expert routed_expert(const Spec& spec, const device::Args& args, std::int64_t local, const Fetch& fetch) {
  const int width = spec.intermediate;
  Expert expert = spec.weight_layout == WeightLayout::own
                      ? expert_of(spec, width, local, args.gate_up, args.down, args.scales)
                      : Expert{{foreign_weights(spec, args, local)}, {}};
  if (spec.gate_up_bias) expert.gate_up.bias = args.gate_up_bias + local * expert.gate_up.weights.shape.halves * width;
  if (spec.down_bias) expert.down.bias = args.down_bias + local * spec.hidden;
  if (spec.smoothing) expert.smoothing = read(args.smoothing + local * width, width, fetch);
  if (spec.act_order) expert.input_order = read(args.input_order + local * spec.hidden, spec.hidden, fetch);
  return expert;
}

Expert shared_expert(Spec spec, const device::Args& args) {
  spec.interleaved = spec.transposed = false;
  return expert_of(spec, spec.shared_intermediate, 0, args.shared_gate_up, args.shared_down, args.shared_scales);
}

/// What becomes of one GEMM's input on its way in.
class Narrowing {
 public:
  Narrowing(const Spec& spec, Activations activations, const float* static_scale, const Fetch& fetch)
      : is_integer_(spec.weights == WeightFormat::int8_w8a8),
        quantizes_(activations == Activations::quantized && codegen::is_bytewise(spec)),
        largest_(is_integer_ ? 127 : largest_e4m3) {
    if (spec.static_scales && static_scale != nullptr) static_scale_ = read(static_scale, 1, fetch)[0];
  }

  void operator()(std::span<double> values) const {
    if (quantizes_) {
      for (std::size_t first = 0; first < values.size(); first += device::scale_block) {
        quantize(values.subspan(first, std::min<std::size_t>(device::scale_block, values.size() - first)));
      }
    } else if (static_scale_) {
      const double limit = double{largest_} * std::abs(*static_scale_);
      for (double& x : values) x = std::clamp(x, -limit, limit);
    }
  }

 private:
  /// The scale and the quotients are fp32, as in the kernels, since they decide each code.
  void quantize(std::span<double> block) const {
    float peak = 0;
    for (const double x : block) peak = std::max(peak, static_cast<float>(std::abs(x)));
    const float scale = static_scale_.value_or(peak / largest_);
    for (double& x : block) {
      const float quotient = std::clamp(scale != 0 ? static_cast<float>(x) * (1 / scale) : 0, -largest_, largest_);
      x = (is_integer_ ? std::nearbyint(quotient) : from_e4m3(to_e4m3(quotient))) * scale;
    }
  }

  bool is_integer_;
  bool quantizes_;
  float largest_;
  std::optional<float> static_scale_;
};

Vector read_quantized_input(const Spec& spec, const device::Args& args, int row, const Fetch& fetch,
                            Activations activations) {
  const auto bytes =
      read(reinterpret_cast<const device::u8*>(args.input.data + row * args.input.stride), spec.hidden, fetch);
  const int span = spec.weights == WeightFormat::fp8_block && !spec.static_scales ? device::scale_block : spec.hidden;
  const Vector scales = spec.static_scales
                            ? Vector{read(args.input_scale, 1, fetch)[0]}
                            : read_floats(args.input_scales, row, codegen::ceil_div(spec.hidden, span), 1, fetch);
  Vector values(spec.hidden);
  for (int i = 0; i < spec.hidden; ++i) {
    const bool is_integer = spec.weights == WeightFormat::int8_w8a8;
    values[i] = (is_integer ? static_cast<std::int8_t>(bytes[i]) : from_e4m3(bytes[i])) * scales[i / span];
    if (activations == Activations::exact) values[i] = to_double(to_bits(values[i], spec.dtype), spec.dtype);
  }
  return values;
}

Vector expert_input(const Expert& expert, const Vector& input, double scale) {
  Vector values(input.size());
  for (int i = 0; i < std::ssize(input); ++i) {
    const int column = expert.input_order.empty() ? i : expert.input_order[i];
    if (column >= 0 && column < std::ssize(input)) values[i] = scale * input[column];
  }
  return values;
}

Vector activations_of(const Spec& spec, const Expert& expert, const Vector& gate_up) {
  Vector values(expert.gate_up.weights.shape.columns);
  const std::size_t up_offset = gate_up.size() - values.size();
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] =
        activate(spec, gate_up[i], gate_up[up_offset + i]) * (expert.smoothing.empty() ? 1 : expert.smoothing[i]);
  }
  return values;
}

double shared_weight(const Spec& spec, const device::Args& args, const Vector& input, const Fetch& fetch) {
  if (!spec.shared_gate) return 1;
  const Vector gate = read_floats(args.shared_gate, spec.hidden, spec.dtype, fetch);
  return sigmoid(std::transform_reduce(gate.begin(), gate.end(), input.begin(), 0.0));
}

}  // namespace

std::vector<Vector> output_rows(const Spec& spec, const device::Args& args, std::span<const int> rows,
                                const Fetch& fetch, Activations activations) {
  codegen::check_buildable(spec, 1);
  const auto read_row = [&](const device::Rows& tensor, int row) {
    if (tensor.data == nullptr) return Vector(output_width(spec));
    return read_floats(tensor.data + row * tensor.stride, spec.hidden, spec.dtype, fetch);
  };

  const Narrowing narrow_input(spec, activations, args.input_scale, fetch);
  const Narrowing narrow_activations(spec, activations, args.activation_scale, fetch);

  std::vector<Vector> inputs(rows.size());
  std::vector<Vector> outputs(rows.size());
  std::map<long long, std::vector<Use>> routed_uses;
  std::vector<Use> shared_uses;
  const std::vector<RowSource> sources = sources_of(spec, args, rows, fetch);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const auto& [row, choices] = sources[i];
    if (row < 0) continue;
    inputs[i] =
        spec.quantized_input ? read_quantized_input(spec, args, row, fetch, activations) : read_row(args.input, row);
    outputs[i] = read_row(spec.layout == Layout::tokens ? args.residual : device::Rows{}, row);
    for (const auto [local, weight] : choices) {
      routed_uses[local].push_back(spec.router == Router::sigmoid_on_input ? Use{i, weight, 1} : Use{i, 1, weight});
    }
    if (spec.shared_intermediate > 0) shared_uses.push_back({i, 1, shared_weight(spec, args, inputs[i], fetch)});
    if (!spec.quantized_input) narrow_input(inputs[i]);
  }

  const auto add_expert = [&](const Expert& expert, const std::vector<Use>& uses) {
    std::vector<Vector> values;
    values.reserve(uses.size());
    for (const Use& use : uses) values.push_back(expert_input(expert, inputs[use.row], use.input_scale));
    values = multiply(expert.gate_up, values, fetch);
    for (Vector& row : values) row = activations_of(spec, expert, row);
    if (!spec.gemm_only) {
      std::ranges::for_each(values, narrow_activations);
      values = multiply(expert.down, values, fetch);
    }
    for (std::size_t u = 0; u < uses.size(); ++u) {
      for (int i = 0; i < output_width(spec); ++i) outputs[uses[u].row][i] += uses[u].output_scale * values[u][i];
    }
  };
  for (const auto& [local, uses] : routed_uses) add_expert(routed_expert(spec, args, local, fetch), uses);
  if (!shared_uses.empty()) add_expert(shared_expert(spec, args), shared_uses);
  return outputs;
}

}  // namespace moejit::reference
