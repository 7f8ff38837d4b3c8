// The stand-alone ops' kernels: which fields of a Spec each reads, their launch shapes and their source text.
#pragma once

#include <vector>

#include "codegen/names.hpp"
#include "codegen/source.hpp"

namespace moejit::ops {
/// Has the values of moejit_op_kind.
enum class Kind : int { top_k, align, token_index, expand, activation, sum };
}  // namespace moejit::ops

namespace moejit::codegen {
template <>
inline constexpr auto names<ops::Kind> = std::to_array<std::string_view>({"top_k", "align", "token_index", "expand",
                                                                          "activation", "sum"});
}  // namespace moejit::codegen

namespace moejit::ops {

/// The constants of one kernel. templates/ops/ explains them.
struct Shape {
  std::string_view function;
  int threads = 0;
  int shared_bytes = 0;
  int lanes = 32;
  int depth = 1;
  int elements = 0;
  int piece_bytes = 0;
  int pieces = 0;
  int chunks = 0;

  // These only choose among the kernels and size their grids.
  int most = 0;  ///< Past this many tokens (top-k) or slots (sorts), the op's second kernel is used
  int most_blocks = 0;
  bool takes_fp32 = true;
};

/// Everything that a call's launches follow from.
struct Setup {
  Kind kind;
  Spec spec;  ///< Only the fields that the op reads, so that models share kernels
  /// top-k: a warp for each token, then smaller teams. Sorts: placing, then counting. The others: rows that are
  /// aligned, then any rows. One that would never be used is left out.
  std::vector<Shape> shapes;
  int device = 0;
};

/// Throws a Failure that names the field, for a spec that makes no sense for this op.
[[nodiscard]] Setup setup_for(Kind kind, const Spec& spec);

/// The kernels are parallel to the shapes.
[[nodiscard]] codegen::Program program_for(const Setup& setup, const codegen::Target& target);
[[nodiscard]] inline codegen::Program program_for(Kind kind, const Spec& spec, const codegen::Target& target) {
  return program_for(setup_for(kind, spec), target);
}

/// The ops that an engine may run this layer's steps with, other than the grouped GEMMs.
[[nodiscard]] std::vector<codegen::Program> programs_for_layer(const Spec& layer, const codegen::Target& target);

}  // namespace moejit::ops
