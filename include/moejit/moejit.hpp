// The C++20 face of moejit: a header-only wrapper over the C ABI in moejit.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "moejit/moejit.h"
#include "moejit/spec.hpp"

namespace moejit {

class Error : public std::runtime_error {
 public:
  Error(moejit_status status, const char* message) : std::runtime_error(message), status_(status) {}

  [[nodiscard]] moejit_status status() const { return status_; }

 private:
  moejit_status status_;
};

using Tensor = moejit_tensor;
using Stats = moejit_stats;

/// Describes a row-major tensor without gaps; change its `strides` for any other.
[[nodiscard]] inline Tensor tensor(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                                   int device = 0) {
  return moejit_contiguous(data, static_cast<std::int32_t>(dtype), device, static_cast<std::int32_t>(shape.size()),
                           shape.begin());
}

/// The tensors of one call, all absent at first. moejit_args lists them.
struct Args : moejit_args {
  Args() : moejit_args(moejit_default_args()) {}
};

/// moejit_options explains the fields. An empty one is left to its environment variable.
struct Options {
  int max_tokens = moejit_default_options().max_tokens;
  int device = MOEJIT_CURRENT_DEVICE;
  std::optional<bool> tune{};
  std::optional<bool> no_compile{};
  bool portable = false;
  double tune_seconds = 0;
  std::optional<std::string> cache_dir{};
  std::optional<std::string> cache_path{};
  std::optional<std::string> nvrtc{};
  std::function<void(moejit_log_level, std::string_view)> log{};  ///< Must not throw
  std::uint64_t cache_limit = 0;
};

namespace detail {

inline void check(moejit_status status) {
  if (status != MOEJIT_OK) throw Error(status, moejit_last_error());
}

/// Between Spec and moejit_spec, either way.
template <class To, class From>
To convert_spec(To to, const From& from) {
#define MOEJIT_COPY(field) to.field = static_cast<decltype(to.field)>(from.field)
  MOEJIT_COPY(experts), MOEJIT_COPY(top_k), MOEJIT_COPY(hidden), MOEJIT_COPY(intermediate);
  MOEJIT_COPY(dtype), MOEJIT_COPY(weights);
  MOEJIT_COPY(router), MOEJIT_COPY(renormalize), MOEJIT_COPY(routed_scale), MOEJIT_COPY(hash_routing);
  MOEJIT_COPY(groups), MOEJIT_COPY(top_groups), MOEJIT_COPY(norm_floor), MOEJIT_COPY(jitter);
  MOEJIT_COPY(activation), MOEJIT_COPY(activation_limit), MOEJIT_COPY(activation_alpha);
  MOEJIT_COPY(interleaved), MOEJIT_COPY(transposed), MOEJIT_COPY(gate_up_bias), MOEJIT_COPY(down_bias);
  MOEJIT_COPY(shared_intermediate), MOEJIT_COPY(shared_gate);
  MOEJIT_COPY(local_experts), MOEJIT_COPY(first_expert), MOEJIT_COPY(expert_map), MOEJIT_COPY(layout);
  MOEJIT_COPY(batch_invariant);
  MOEJIT_COPY(group_size), MOEJIT_COPY(zero_points), MOEJIT_COPY(scale_dtype), MOEJIT_COPY(act_order);
  MOEJIT_COPY(static_scales), MOEJIT_COPY(quantized_input), MOEJIT_COPY(smoothing), MOEJIT_COPY(weight_only);
  MOEJIT_COPY(gemm_only), MOEJIT_COPY(weight_layout), MOEJIT_COPY(indexed_groups);
#undef MOEJIT_COPY
  return to;
}

/// The result points into `options`.
inline moejit_options c_options(const Options& options) {
  const auto flag = [](std::optional<bool> value) { return value ? int{*value} : int{MOEJIT_FROM_ENVIRONMENT}; };
  const auto text = [](const std::optional<std::string>& value) { return value ? value->c_str() : nullptr; };
  moejit_options result = moejit_default_options();
  result.max_tokens = options.max_tokens;
  result.device = options.device;
  result.tune = flag(options.tune);
  result.no_compile = flag(options.no_compile);
  result.portable = options.portable;
  result.tune_seconds = options.tune_seconds;
  result.cache_dir = text(options.cache_dir);
  result.cache_path = text(options.cache_path);
  result.nvrtc = text(options.nvrtc);
  result.cache_limit = options.cache_limit;
  if (options.log) {
    result.log_user = const_cast<Options*>(&options);
    result.log = [](void* user, moejit_log_level level, const char* message) noexcept {
      static_cast<const Options*>(user)->log(level, message);
    };
  }
  return result;
}

}  // namespace detail

/// Serves every layer of one shape, on any number of threads and streams. Every failure throws an Error.
class Plan {
 public:
  /// All slow work happens here.
  explicit Plan(const Spec& spec, const Options& options = {}) : max_tokens_(options.max_tokens) {
    const moejit_spec c_spec = detail::convert_spec(moejit_default_spec(), spec);
    const moejit_options c_options = detail::c_options(options);
    moejit_plan* plan = nullptr;
    detail::check(moejit_plan_create(&c_spec, &c_options, &plan));
    plan_.reset(plan);
  }

  /// `stream` is a cudaStream_t or a CUstream.
  void run(const moejit_args& args, CUstream_st* stream) const { detail::check(moejit_plan_run(get(), &args, stream)); }

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes(max_tokens_); }
  [[nodiscard]] std::size_t workspace_bytes(int tokens) const {
    std::size_t bytes = 0;
    detail::check(moejit_plan_workspace_bytes(get(), tokens, &bytes));
    return bytes;
  }

  [[nodiscard]] std::string config(int tokens) const {
    const char* name = nullptr;
    detail::check(moejit_plan_config(get(), tokens, &name));
    return name;
  }

  [[nodiscard]] Stats stats() const {
    Stats result = moejit_default_stats();
    detail::check(moejit_plan_stats(get(), &result));
    return result;
  }

  [[nodiscard]] const moejit_plan* get() const { return plan_.get(); }

 private:
  std::unique_ptr<moejit_plan, decltype(&moejit_plan_destroy)> plan_{nullptr, moejit_plan_destroy};
  int max_tokens_;
};

/// Fills the writable cache for an architecture such as "sm_90a". It needs no GPU.
inline Stats build_cache(const Spec& spec, const std::string& arch, const Options& options = {}) {
  const moejit_spec c_spec = detail::convert_spec(moejit_default_spec(), spec);
  const moejit_options c_options = detail::c_options(options);
  Stats stats = moejit_default_stats();
  detail::check(moejit_build_cache(&c_spec, &c_options, arch.c_str(), &stats));
  return stats;
}

}  // namespace moejit
