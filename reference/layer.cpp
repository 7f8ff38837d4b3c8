#include "reference/layer.hpp"

#include <map>

#include "codegen/spec.hpp"
#include "reference/formulas.hpp"
#include "reference/matrix.hpp"

namespace moejit::reference {
namespace {

struct Expert {
  Linear gate_up;
  Linear down;
  bool interleaved = false;
};

/// One pass of a row through an expert.
struct Use {
  std::size_t row;  ///< Among the rows that were asked for
  double input_scale;
  double output_scale;
};

int gate_up_rows(const Spec& spec, int width) { return codegen::is_gated(spec) ? 2 * width : width; }

Expert routed_expert(const Spec& spec, const device::Args& args, std::int64_t local) {
  const auto linear = [&](const device::u16* weights, const device::u16* bias, int outputs, int inputs) {
    return Linear{.weights = weights + local * outputs * inputs,
                  .bias = bias != nullptr ? bias + local * outputs : nullptr,
                  .outputs = outputs,
                  .inputs = inputs,
                  .dtype = spec.dtype,
                  .transposed = spec.transposed};
  };
  return {linear(args.gate_up, spec.gate_up_bias ? args.gate_up_bias : nullptr, gate_up_rows(spec, spec.intermediate),
                 spec.hidden),
          linear(args.down, spec.down_bias ? args.down_bias : nullptr, spec.hidden, spec.intermediate),
          spec.interleaved};
}

Expert shared_expert(const Spec& spec, const device::Args& args) {
  const int width = spec.shared_intermediate;
  return {{.weights = args.shared_gate_up,
           .outputs = gate_up_rows(spec, width),
           .inputs = spec.hidden,
           .dtype = spec.dtype},
          {.weights = args.shared_down, .outputs = spec.hidden, .inputs = width, .dtype = spec.dtype}};
}

/// -1 for an id that is not one of this rank's experts.
long long local_index(const Spec& spec, const device::Args& args, long long id, const Fetch& fetch) {
  if (id < 0 || id >= spec.experts) return -1;
  const long long local = spec.expert_map ? read(args.expert_map + id, 1, fetch)[0] : id - spec.first_expert;
  return local >= 0 && local < codegen::local_experts(spec) ? local : -1;
}

Vector activations(const Spec& spec, const Expert& expert, const Vector& gate_up) {
  const std::size_t width = expert.down.inputs;
  const std::size_t up_offset = gate_up.size() - width;
  Vector values(width);
  for (std::size_t i = 0; i < width; ++i) {
    values[i] = expert.interleaved ? activate(spec, gate_up[2 * i], gate_up[2 * i + 1])
                                   : activate(spec, gate_up[i], gate_up[up_offset + i]);
  }
  return values;
}

void add_expert(const Spec& spec, const Expert& expert, const std::vector<Use>& uses, const std::vector<Vector>& inputs,
                std::vector<Vector>& outputs, const Fetch& fetch) {
  std::vector<Vector> values;
  for (const Use& use : uses) {
    for (double& x : values.emplace_back(inputs[use.row])) x *= use.input_scale;
  }
  values = multiply(expert.gate_up, values, fetch);
  for (Vector& gate_up : values) gate_up = activations(spec, expert, gate_up);
  values = multiply(expert.down, values, fetch);
  for (std::size_t u = 0; u < uses.size(); ++u) {
    for (int i = 0; i < spec.hidden; ++i) outputs[uses[u].row][i] += uses[u].output_scale * values[u][i];
  }
}

double shared_weight(const Spec& spec, const device::Args& args, const Vector& input, const Fetch& fetch) {
  if (!spec.shared_gate) return 1;
  const Linear gate{.weights = args.shared_gate, .outputs = 1, .inputs = spec.hidden, .dtype = spec.dtype};
  return sigmoid(multiply(gate, {input}, fetch)[0][0]);
}

}  // namespace

std::vector<Vector> output_rows(const Spec& spec, const device::Args& args, std::span<const int> rows,
                                const Fetch& fetch) {
  codegen::check_buildable(spec, 1);
  const auto read_row = [&](const device::Rows& tensor, int row) {
    if (tensor.data == nullptr) return Vector(spec.hidden);
    return read_floats(tensor.data + row * tensor.stride, spec.hidden, spec.dtype, fetch);
  };

  std::vector<Vector> inputs(rows.size());
  std::vector<Vector> outputs(rows.size());
  std::map<long long, std::vector<Use>> routed_uses;
  std::vector<Use> shared_uses;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const std::vector<Choice> choices = route(spec, args, rows[i], fetch);
    if (choices.empty()) continue;
    inputs[i] = read_row(args.input, rows[i]);
    outputs[i] = read_row(args.residual, rows[i]);
    for (const auto [id, weight] : choices) {
      const long long local = local_index(spec, args, id, fetch);
      if (local < 0) continue;
      routed_uses[local].push_back(spec.router == Router::sigmoid_on_input ? Use{i, weight, 1} : Use{i, 1, weight});
    }
    if (spec.shared_intermediate > 0) shared_uses.push_back({i, 1, shared_weight(spec, args, inputs[i], fetch)});
  }

  for (const auto& [local, uses] : routed_uses) {
    add_expert(spec, routed_expert(spec, args, local), uses, inputs, outputs, fetch);
  }
  if (!shared_uses.empty()) add_expert(spec, shared_expert(spec, args), shared_uses, inputs, outputs, fetch);
  return outputs;
}

}  // namespace moejit::reference
