// A checkpoint's layer, its way onto the machine, and the comparison of what was imported with what it means.
#pragma once

#include "tests/importing/checkpoint.hpp"
#include "tests/machine/machine.hpp"

namespace moejit::importing::test {

using namespace machine;

/// Without a gate, `gate` has no rows.
struct Expert {
  Projection gate, up, down;
};

enum class Giving : int { stacked, stacked_and_fused, one_projection_at_a_time };

class Model {
 public:
  /// `spec` is one rank's, and the checkpoint is `full_width` wide; a shared expert is split in the same proportion.
  Model(const Spec& spec, moejit_checkpoint kind, int full_width, DType block_scale_dtype = DType::uint8);

  [[nodiscard]] std::vector<moejit_source> sources(Giving giving, int first_column = 0);
  /// Every byte starts as 0xFF.
  [[nodiscard]] Args empty_layer();
  Args imported(Giving giving, int first_column = 0);
  /// Every weight, bias and input order must be exactly the checkpoint's.
  void expect_imported(const moejit_args& layer, int first_column = 0) const;

  /// It lasts as long as the model.
  [[nodiscard]] Tensor upload(const HostTensor& tensor, bool writable = false);

  Spec spec;
  moejit_checkpoint kind;
  std::vector<Expert> experts;
  std::vector<Expert> shared;

 private:
  [[nodiscard]] moejit_projection upload(const std::vector<Projection>& projections, bool stacked);
  void add_sources(std::span<const Expert> given, Giving giving, Source source, std::vector<moejit_source>& sources);

  std::vector<std::shared_ptr<void>> memory_;
};

template <class T>
[[nodiscard]] std::vector<T> download(const moejit_tensor& tensor, std::size_t first, std::size_t count) {
  std::vector<T> values(count);
  copy(values.data(), static_cast<const T*>(tensor.data) + first, count * sizeof(T));
  return values;
}

}  // namespace moejit::importing::test
