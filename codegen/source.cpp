#include "codegen/source.hpp"

#include <iterator>
#include <type_traits>

#include "codegen/shape.hpp"
#include "codegen/spec.hpp"
#include "codegen/wgmma_text.hpp"

namespace moejit::codegen {
namespace {

struct Entry {
  std::string_view header;
  std::string_view function;
};

Entry entry_of(Step step) {
  static constexpr std::array<Entry, 10> entries{{{"few", "few_up"},
                                                  {"few", "few_down"},
                                                  {"sort", "route"},
                                                  {"sort", "sort"},
                                                  {"sort", "route_and_sort"},
                                                  {"copy_input", "copy_input"},
                                                  {"stream", "stream_up"},
                                                  {"stream", "stream_down"},
                                                  {"wgmma", "wgmma"},
                                                  {"sum", "sum"}}};
  return entries.at(static_cast<std::size_t>(step));
}

template <class Enum>
constexpr std::string_view type_name = std::is_same_v<Enum, DType>          ? "DType"
                                       : std::is_same_v<Enum, WeightFormat> ? "WeightFormat"
                                       : std::is_same_v<Enum, WeightLayout> ? "WeightLayout"
                                       : std::is_same_v<Enum, Router>       ? "Router"
                                       : std::is_same_v<Enum, Activation>   ? "Activation"
                                                                            : "Layout";

template <class T>
void add_constant(std::string& text, std::string_view name, T value) {
  const auto out = std::back_inserter(text);
  if constexpr (std::is_enum_v<T>) {
    fmt::format_to(out, "  static constexpr {0} {1} = {0}::{2};\n", type_name<T>, name, name_of(value));
  } else if constexpr (std::is_floating_point_v<T>) {
    fmt::format_to(out, "  static constexpr float {} = {:.8e}F;\n", name, value);  // Nine digits name a float exactly
  } else {
    fmt::format_to(out, "  static constexpr {} {} = {};\n", std::is_same_v<T, bool> ? "bool" : "int", name, value);
  }
}

std::string shape_struct(const Shape& shape) {
  std::string text = "struct Shape {\n";
  add_constant(text, "threads", shape.threads);
  add_constant(text, "shared_bytes", shape.shared_bytes);
  for (const auto& [name, value] : shape.constants) add_constant(text, name, value);
  return text + "};\n";
}

KernelSource kernel_source(Step step, const Program& program, std::string_view layer) {
  const Shape shape = shape_of(step, program.spec, program.target, program.config);
  const Entry entry = entry_of(step);
  const bool maps = step == Step::wgmma;
  return {.step = step,
          .name = fmt::format("moejit_{}", entry.function),
          .text = fmt::format(
              R"(#define MOEJIT_SM90_PTX {sm90:d}
#include "kernels/{header}.hpp"
{wrappers}
namespace {{
using namespace moejit;
using namespace moejit::device;
{layer}{shape}}}

extern "C" __global__ void __launch_bounds__({threads}, {blocks}){pairs}
moejit_{function}(const __grid_constant__ Params params{maps_parameter}) {{
  {function}<Layer, Shape>(params{maps_argument});
}}
)",
              fmt::arg("sm90", program.target.has_dependent_launch()), fmt::arg("header", entry.header),
              fmt::arg("wrappers", maps ? wgmma_definition(program.spec, program.config.tokens) : ""),
              fmt::arg("layer", layer), fmt::arg("shape", shape_struct(shape)), fmt::arg("threads", shape.threads),
              fmt::arg("blocks", shape.resident_blocks), fmt::arg("function", entry.function),
              fmt::arg("pairs", shape.paired ? " MOEJIT_IN_PAIRS" : ""),
              fmt::arg("maps_parameter", maps ? ", const __grid_constant__ TensorMaps maps" : ""),
              fmt::arg("maps_argument", maps ? ", maps" : "")),
          .threads = shape.threads,
          .shared_bytes = shape.shared_bytes,
          .takes_tensor_maps = maps,
          .paired = shape.paired};
}

}  // namespace

std::string layer_struct(Spec spec) {
  spec.local_experts = local_experts(spec);
  std::string text = "struct Layer {\n";
  for_each_field(spec, [&](std::string_view name, auto value) {
    // These two only narrow the choice of kernels.
    if (name != "batch_invariant" && name != "weight_only") add_constant(text, name, value);
  });
  add_constant(text, "gated", is_gated(spec));
  add_constant(text, "selection_bias", uses_selection_bias(spec));
  add_constant(text, "shared_slices", shared_slices(spec));
  add_constant(text, "slots_per_token", slots_per_token(spec));
  return text + "};\n";
}

std::vector<std::string> compile_options(const Target& target) {
  // Warning 177 is for each constant that a kernel does not use. The log of -v shows spills.
  return {"--gpu-architecture=" + target.arch(), "--std=c++20", "--device-as-default-execution-space",
          "--diag-suppress=177", "--ptxas-options=-v"};
}

bool quantizes_activations(const Spec& spec, const Config& config) {
  return is_bytewise(spec) && config.family == Family::wgmma;
}

Program generate(const Spec& spec, const Target& target, const Config& config, int tokens) {
  check_buildable(spec, std::max(tokens, 1));
  if (const auto reason = why_illegal(spec, target, config, tokens)) {
    throw Failure(Fault::invalid_argument, "config {} cannot run {} tokens: {}", to_string(config), tokens, *reason);
  }
  Program program{spec, target, config, {}};
  const std::string layer = layer_struct(spec);
  for (const Step step : steps_of(spec, config, tokens)) program.kernels.push_back(kernel_source(step, program, layer));
  return program;
}

}  // namespace moejit::codegen
