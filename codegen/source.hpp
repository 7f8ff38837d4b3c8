// The kernels of one config, as text for NVRTC.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/config.hpp"

namespace moejit::codegen {

/// A file of templates/, embedded at build time. Both texts end in a NUL that `size()` does not count.
struct Header {
  std::string_view name;
  std::string_view text;
};
[[nodiscard]] std::span<const Header> template_headers();

/// Everything that NVRTC is told for this target.
[[nodiscard]] std::vector<std::string> compile_options(const Target& target);

enum class Step : int { few_up, few_down, route, sort, route_and_sort, copy_input, stream_up, stream_down, wgmma, sum };

/// Configs often share kernels: equal text means the same kernel.
struct KernelSource {
  Step step = Step::route;
  std::string name;  ///< The extern "C" entry point
  std::string text;  ///< Includes template headers by name
  int threads = 0;
  int shared_bytes = 0;
  bool takes_tensor_maps = false;  ///< (Params, TensorMaps) instead of (Params)
  bool paired = false;             ///< Its blocks run as clusters of two
};

struct Program {
  Spec spec;
  Target target;
  Config config;
  std::vector<KernelSource> kernels;
};

/// Whether the GEMMs multiply 8-bit activations, with a scale for each row and 128 columns. Others keep 16 bits, and
/// of a static scale honour only its range.
[[nodiscard]] bool quantizes_activations(const Spec& spec, const Config& config);

/// The generated struct Layer.
[[nodiscard]] std::string layer_struct(Spec spec);

/// Serves every token count from 0 to `tokens`. Throws a Failure if the config is illegal.
[[nodiscard]] Program generate(const Spec& spec, const Target& target, const Config& config, int tokens);

}  // namespace moejit::codegen
