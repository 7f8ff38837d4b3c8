// A header-only C++20 wrapper over import.h, which explains the calls.
#pragma once

#include "moejit/import.h"
#include "moejit/moejit.hpp"

namespace moejit {

/// A checkpoint's tensors, all absent at first. moejit_source lists them.
struct Source : moejit_source {
  Source() : moejit_source(moejit_default_source()) {}
};

namespace detail {

template <class Visit>
void for_each_imported(moejit_args& layer, Visit visit) {
  for (Tensor* tensor :
       {&layer.gate_up, &layer.down, &layer.gate_up_scales, &layer.down_scales, &layer.gate_up_bias, &layer.input_order,
        &layer.shared_gate_up, &layer.shared_down, &layer.shared_gate_up_scales, &layer.shared_down_scales}) {
    if (tensor->rank > 0) visit(*tensor);
  }
}

}  // namespace detail

/// Serves every layer of one spec. Every failure throws an Error.
class Importer {
 public:
  /// All slow work happens here.
  Importer(const Spec& spec, moejit_checkpoint checkpoint, const Options& options = {}) {
    const moejit_spec c_spec = detail::convert_spec(moejit_default_spec(), spec);
    const moejit_options c_options = detail::c_options(options);
    moejit_importer* importer = nullptr;
    detail::check(moejit_importer_create(&c_spec, checkpoint, &c_options, &importer));
    importer_.reset(importer);
  }

  /// Describes the tensors that `run` writes. `allocate(bytes)` gives each its GPU memory, which stays the caller's.
  [[nodiscard]] Args make_layer(const std::function<void*(std::size_t)>& allocate) const {
    Args layer;
    detail::check(moejit_importer_describe(get(), &layer));
    detail::for_each_imported(layer, [&](Tensor& tensor) { tensor.data = allocate(moejit_tensor_bytes(&tensor)); });
    return layer;
  }

  void run(const moejit_source& source, const moejit_args& layer, CUstream_st* stream) const {
    detail::check(moejit_importer_run(get(), &source, &layer, stream));
  }

  void finish(CUstream_st* stream) const { detail::check(moejit_importer_finish(get(), stream)); }

  [[nodiscard]] const moejit_importer* get() const { return importer_.get(); }

 private:
  std::unique_ptr<moejit_importer, decltype(&moejit_importer_destroy)> importer_{nullptr, moejit_importer_destroy};
};

}  // namespace moejit
