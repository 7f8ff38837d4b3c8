// The plain double-precision MoE layer: the one definition of "right".
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "moejit/spec.hpp"
#include "templates/args.hpp"

namespace moejit::reference {

/// Copies bytes from an address in Args to host memory. It is called only from the calling thread.
using Fetch = std::function<void(void* to, const void* from, std::size_t bytes)>;

struct Choice {
  long long expert;
  double weight;
};

/// One token's routed slots before any expert map, best first and ties to the lower id; or the caller's ids and
/// weights. In the sorted and batched layouts, the row's one expert, or nothing for a row past the counts.
[[nodiscard]] std::vector<Choice> route(const Spec& spec, const device::Args& args, int token, const Fetch& fetch);

/// The rows of one call's output, and the values in each.
[[nodiscard]] constexpr int output_height(const Spec& spec, int tokens) {
  return spec.gemm_only ? tokens * spec.top_k : tokens;
}
[[nodiscard]] constexpr int output_width(const Spec& spec) { return spec.gemm_only ? spec.intermediate : spec.hidden; }

/// What one output row is made from.
struct RowSource {
  int input_row = -1;             ///< -1 for a row that is left alone
  std::vector<Choice> choices{};  ///< Only those of this rank, by local index
};
[[nodiscard]] std::vector<RowSource> sources_of(const Spec& spec, const device::Args& args, std::span<const int> rows,
                                                const Fetch& fetch);

/// How the GEMMs' inputs are held. Either way a static scale clamps them.
enum class Activations : int {
  exact,      ///< The input has the layer's dtype, to which a quantised one is rounded. Nothing is rounded after that
  quantized,  ///< In 8 bits, as where codegen::quantizes_activations() is true. Only for FP8 and int8_w8a8
};

/// These rows of the output of a layer, or of a GEMM alone. A row that the call leaves alone is empty.
[[nodiscard]] std::vector<std::vector<double>> output_rows(const Spec& spec, const device::Args& args,
                                                           std::span<const int> rows, const Fetch& fetch,
                                                           Activations activations = Activations::exact);

}  // namespace moejit::reference
