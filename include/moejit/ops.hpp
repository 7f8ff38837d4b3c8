// A header-only C++20 wrapper over ops.h, which explains the ops.
#pragma once

#include "moejit/moejit.hpp"
#include "moejit/ops.h"

namespace moejit {

/// Has the values of moejit_op_kind.
enum class OpKind : std::int32_t { top_k, align, token_index, expand, activation, sum };

// The tensors of one call, all absent at first.
struct TopKArgs : moejit_top_k_args {
  TopKArgs() : moejit_top_k_args(moejit_default_top_k_args()) {}
};
struct AlignArgs : moejit_align_args {
  AlignArgs() : moejit_align_args(moejit_default_align_args()) {}
};
struct TokenIndexArgs : moejit_token_index_args {
  TokenIndexArgs() : moejit_token_index_args(moejit_default_token_index_args()) {}
};
struct ExpandArgs : moejit_expand_args {
  ExpandArgs() : moejit_expand_args(moejit_default_expand_args()) {}
};
struct ActivationArgs : moejit_activation_args {
  ActivationArgs() : moejit_activation_args(moejit_default_activation_args()) {}
};
struct SumArgs : moejit_sum_args {
  SumArgs() : moejit_sum_args(moejit_default_sum_args()) {}
};

/// Serves every token count, on any number of threads and streams. Every failure throws an Error.
class Op {
 public:
  /// All slow work happens here.
  Op(OpKind kind, const Spec& spec, const Options& options = {}) {
    const moejit_spec c_spec = detail::convert_spec(moejit_default_spec(), spec);
    const moejit_options c_options = detail::c_options(options);
    moejit_op* op = nullptr;
    detail::check(moejit_op_create(static_cast<std::int32_t>(kind), &c_spec, &c_options, &op));
    op_.reset(op);
  }

  void run(const moejit_top_k_args& args, CUstream_st* stream) const { call(moejit_top_k_run, args, stream); }
  void run(const moejit_align_args& args, CUstream_st* stream) const { call(moejit_align_run, args, stream); }
  void run(const moejit_token_index_args& args, CUstream_st* stream) const {
    call(moejit_token_index_run, args, stream);
  }
  void run(const moejit_expand_args& args, CUstream_st* stream) const { call(moejit_expand_run, args, stream); }
  void run(const moejit_activation_args& args, CUstream_st* stream) const { call(moejit_activation_run, args, stream); }
  void run(const moejit_sum_args& args, CUstream_st* stream) const { call(moejit_sum_run, args, stream); }

  [[nodiscard]] std::size_t workspace_bytes(std::int64_t slots) const {
    std::size_t bytes = 0;
    detail::check(moejit_op_workspace_bytes(get(), slots, &bytes));
    return bytes;
  }

  [[nodiscard]] const moejit_op* get() const { return op_.get(); }

 private:
  template <class Function, class Struct>
  void call(Function function, const Struct& args, CUstream_st* stream) const {
    detail::check(function(get(), &args, stream));
  }

  std::unique_ptr<moejit_op, decltype(&moejit_op_destroy)> op_{nullptr, moejit_op_destroy};
};

}  // namespace moejit
