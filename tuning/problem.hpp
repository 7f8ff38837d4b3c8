// Random tensors on the GPU for any Spec, made once and used for every token count up to a maximum.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tuning/weights.hpp"

namespace moejit::tuning {

/// Queues one call of the layer, as `Plan::run` does.
using Launch = std::function<void(const device::Args&, void* workspace, CUstream)>;

template <class Runnable>
[[nodiscard]] Launch launch_of(const Runnable& runnable) {
  return [&runnable](const device::Args& args, void* workspace, CUstream stream) {
    runnable.run(args, workspace, stream);
  };
}

[[nodiscard]] constexpr int calls_per_graph(int tokens) {
  if (tokens <= 16) return 24;
  return tokens <= 1024 ? 8 : 4;
}

class Problem;

struct ProblemOptions {
  int max_tokens = 1;
  bool timed = false;             ///< A graph's worth of calls and 1.5 GB of weights, instead of one call and one copy
  bool skewed = false;            ///< Each expert's logits have a mean of their own, itself standard normal
  bool supplied_routing = false;  ///< Ids and weights in place of logits; row weights in the other layouts
  bool residual = false;          ///< Only a whole layer in the tokens layout has one
  /// How often each of all the experts is chosen, on any scale, such as a recorded histogram. It overrides `skewed`.
  std::vector<double> expert_shares{};
  int block_rows = 0;  ///< gemm_only in the tokens layout: slots come in blocks of so many, in place of ids
  int choices = 1;     ///< The other layouts: the rows come from tokens that each chose so many distinct experts
  const Problem* weights_from = nullptr;  ///< Shares the weights of this Problem, which has the same Spec
};

/// In the tokens layout, a row of the first call is the same at every token count, and so is its right result.
/// Made, used and destroyed while the device's context is current; the probe must outlive it.
class Problem {
 public:
  /// Makes fewer copies of the weights where memory is short, and throws a Failure if not even one fits.
  Problem(const Probe& probe, const Spec& spec, const ProblemOptions& options);

  /// Each has its own input, routing and output. The batched layout rounds `tokens` down to a multiple of the experts.
  [[nodiscard]] std::vector<device::Args> calls(int tokens);
  /// The output rows that the first call writes: all of them in the tokens layout.
  [[nodiscard]] std::vector<bool> live_rows(int tokens);
  /// The bytes of input and output that the first call moves.
  [[nodiscard]] double row_bytes(int tokens);

  /// The mean number of local experts that a call uses, among the first so many calls.
  [[nodiscard]] double distinct_experts(int tokens, std::size_t first_calls = SIZE_MAX);
  /// Draws new routing for the calls after the first until that mean is within 1% of `wanted`, by default its
  /// expectation, or is the closest of 64 draws. Uneven routing is left as it is. Returns the mean.
  /// Calls that were made before are out of date.
  double match_distinct_experts(int tokens, std::optional<double> wanted);
  /// Draws new logits for those of these rows of the first call whose routing depends on rounding.
  void avoid_near_ties(std::span<const int> rows);

  [[nodiscard]] const Spec& spec() const { return spec_; }
  [[nodiscard]] const Probe& probe() const { return probe_; }
  [[nodiscard]] const runtime::DeviceBuffer& workspace() const { return workspace_; }
  /// Every copy of the experts' weights.
  [[nodiscard]] const runtime::DeviceBuffer& weights() const { return weights_->memory(); }

 private:
  struct Counts {
    std::vector<int> values;  // [calls, local experts]
    int* on_device = nullptr;
  };

  template <class T>
  T* allocate(std::size_t count) {
    return buffers_.emplace_back(count * sizeof(T)).template data<T>();
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    T* data = allocate<T>(values.size());
    probe_.stream().copy(data, values.data(), values.size() * sizeof(T));
    return data;
  }

  template <class T>
  static T* row_of(const device::Table& table, std::size_t row) {
    return table.data == nullptr ? nullptr : static_cast<T*>(table.data) + row * table.stride;
  }

  device::u16* random_tensor(std::size_t count, double deviation);
  float* random_scales(std::size_t count, double mean);

  void make_rows(std::size_t rows);
  void make_router(std::size_t rows);
  void make_side_tensors();
  void draw_routing(std::size_t first_row, std::size_t rows, std::uint64_t seed);
  void draw_counts(Counts& counts, int tokens, int first_call, std::uint64_t seed);
  Counts& counts(int tokens);
  [[nodiscard]] std::vector<device::Args> calls_without_blocks(int tokens);
  void list_in_blocks(std::vector<device::Args>& calls);
  [[nodiscard]] std::vector<int> local_ids(const device::Args& args) const;
  [[nodiscard]] int call_count(int tokens) const { return options_.timed ? calls_per_graph(tokens) : 1; }

  const Probe& probe_;
  Spec spec_;
  ProblemOptions options_;
  std::vector<runtime::DeviceBuffer> buffers_;
  runtime::DeviceBuffer workspace_;
  std::shared_ptr<const RandomWeights> weights_;  // Made last, from the memory that is left
  runtime::DeviceBuffer device_popularity_;

  device::Args first_call_{};
  std::vector<double> shares_;  // Of the experts that routing chooses from; empty when they are even
  std::vector<float> selection_bias_;
  std::vector<int> local_index_;  // -1 for an expert held elsewhere
  std::map<int, Counts> counts_;
  std::map<int, runtime::DeviceBuffer> blocks_;
};

}  // namespace moejit::tuning
