#include "python/binding/signature.hpp"

#include <charconv>
#include <ranges>

#include "codegen/names.hpp"
#include "python/binding/kept.hpp"

namespace moejit::binding {
namespace {

struct NamedTensor {
  std::string_view name;
  Tensor moejit_args::*field;
};

// clang-format off
#define MOEJIT_NAMED(field) NamedTensor{#field, &moejit_args::field}
constexpr std::array named_inputs = {
    MOEJIT_NAMED(logits), MOEJIT_NAMED(ids), MOEJIT_NAMED(weights), MOEJIT_NAMED(gate_up), MOEJIT_NAMED(down),
    MOEJIT_NAMED(residual), MOEJIT_NAMED(gate_up_bias), MOEJIT_NAMED(down_bias), MOEJIT_NAMED(shared_gate_up),
    MOEJIT_NAMED(shared_down), MOEJIT_NAMED(shared_gate), MOEJIT_NAMED(selection_bias), MOEJIT_NAMED(expert_scales),
    MOEJIT_NAMED(token_ids), MOEJIT_NAMED(hash_table), MOEJIT_NAMED(expert_map), MOEJIT_NAMED(counts),
    MOEJIT_NAMED(gate_up_scales), MOEJIT_NAMED(down_scales), MOEJIT_NAMED(shared_gate_up_scales),
    MOEJIT_NAMED(shared_down_scales), MOEJIT_NAMED(input_scale), MOEJIT_NAMED(activation_scale),
    MOEJIT_NAMED(input_scales), MOEJIT_NAMED(smoothing), MOEJIT_NAMED(input_order), MOEJIT_NAMED(output_rows)};
constexpr std::array named_outputs = {MOEJIT_NAMED(output), MOEJIT_NAMED(chosen_ids), MOEJIT_NAMED(chosen_weights)};
#undef MOEJIT_NAMED
// clang-format on

Tensor moejit_args::*tensor_named(std::string_view name) {
  for (const std::span<const NamedTensor> known : {std::span<const NamedTensor>(named_inputs), {named_outputs}}) {
    if (const auto found = std::ranges::find(known, name, &NamedTensor::name); found != known.end())
      return found->field;
  }
  throw Failure(Fault::invalid_argument, "the layer has no tensor named '{}'; use one of {}", name,
                fmt::join(named_inputs | std::views::transform(&NamedTensor::name), ", "));
}

template <class T>
void parse_value(std::string_view name, std::string_view text, T& value) {
  if constexpr (std::is_enum_v<T>) {
    value = codegen::parse_name<T>(name, text);
  } else if constexpr (std::is_same_v<T, bool>) {
    value = text == "True" || text == "1";
    require(value || text == "False" || text == "0", "{} is '{}'; use True or False", name, text);
  } else {
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    require(error == std::errc{} && end == text.end(), "{} is '{}'; it must be a 32-bit {}", name, text,
            std::is_integral_v<T> ? "integer" : "float");
  }
}

void set_field(Spec& spec, std::string_view name, std::string_view text) {
  std::vector<std::string_view> others;
  bool found = false;
  codegen::for_each_field(spec, [&](std::string_view field, auto& value) {
    others.push_back(field);
    if (field != name) return;
    parse_value(name, text, value);
    found = true;
  });
  require(found, "the Spec has no field named '{}'; use one of {}", name, fmt::join(others, ", "));
}

Signature parse(std::string_view text) {
  Signature signature;
  while (!text.empty()) {
    const std::string_view item = text.substr(0, text.find(','));
    text.remove_prefix(std::min(item.size() + 1, text.size()));
    if (const std::size_t equals = item.find('='); equals != std::string_view::npos) {
      set_field(signature.spec, item.substr(0, equals), item.substr(equals + 1));
      continue;
    }
    const auto field = tensor_named(item);
    require(std::ranges::find(signature.tensors, field) == signature.tensors.end(), "{} is given twice", item);
    signature.tensors.push_back(field);
  }
  return signature;
}

}  // namespace

Args Signature::bind(std::span<const TorchTensor> inputs, std::span<const TorchTensor> outputs) const {
  require(inputs.size() + outputs.size() == tensors.size(), "the signature names {} tensors, but {} are given",
          tensors.size(), inputs.size() + outputs.size());
  Args args;
  auto field = tensors.begin();
  for (const TorchTensor& tensor : inputs) args.** field++ = describe(tensor);
  // The compiler trusts the schema's marks, so nothing in the list that it takes as read-only may be written.
  for (const NamedTensor& output : named_outputs) {
    require(!is_given(args.*output.field), "{} is written, so it must be among layer_out's outputs", output.name);
  }
  for (const TorchTensor& tensor : outputs) args.** field++ = describe(tensor);
  return args;
}

const Signature& parse_signature(const std::string& text) {
  static Kept<std::string, Signature> signatures;
  return signatures.get(text, [&] { return parse(text); });
}

}  // namespace moejit::binding
