// What a search knows of one token range, and what it should try there next.
#pragma once

#include <deque>
#include <span>
#include <unordered_set>
#include <vector>

#include "tuning/grid.hpp"
#include "tuning/trials.hpp"

namespace moejit::tuning {

enum class Effort : int {
  quick,       ///< The default against its likeliest rivals
  full,        ///< All candidates, steps from the fastest until none is faster, and the few-token kernels' grid
  exhaustive,  ///< The whole grid as well
};

/// It depends on nothing but its outcomes and its neighbours', so adding those of a killed search resumes that.
class Standing {
 public:
  /// `recorded` is the config that serves now.
  Standing(const Grid& grid, Effort effort, std::optional<codegen::Config> recorded);

  /// A failure cancels an earlier pass of the same config.
  void add(Outcome outcome);
  /// Once the queue is empty, adds what the results here and in the ranges beside it now suggest.
  void refill(std::span<const Standing* const> beside);

  [[nodiscard]] int tokens() const { return grid_.tokens; }
  [[nodiscard]] Effort effort() const { return effort_; }
  [[nodiscard]] const Grid& grid() const { return grid_; }
  [[nodiscard]] const codegen::Config& default_config() const { return required_.front(); }
  /// The untried configs, the most promising first.
  [[nodiscard]] const std::deque<codegen::Config>& queue() const { return queue_; }
  [[nodiscard]] const std::vector<Outcome>& outcomes() const { return outcomes_; }
  /// Until the default and the recorded config have been tried, nothing should replace them.
  [[nodiscard]] bool has_tried_required() const;
  [[nodiscard]] bool has_failed(const codegen::Config& config) const;
  [[nodiscard]] double spent_seconds() const { return spent_seconds_; }

  /// Each is null unless one has passed. The pointers last until the next `add`.
  [[nodiscard]] const Outcome* find(const codegen::Config& config) const;
  [[nodiscard]] const Outcome* first_passed() const;
  [[nodiscard]] const Outcome* fastest(std::optional<codegen::Family> family = {}) const;
  /// Those that passed, the fastest first.
  [[nodiscard]] std::vector<Outcome> ranking() const;

 private:
  void enqueue(std::span<const codegen::Config> configs);
  void enqueue_rivals();
  void enqueue_few_token_grid();
  [[nodiscard]] const Outcome* best_by(std::optional<codegen::Family> family, double margin) const;
  /// The family's fastest, but for gains so small that following them would chase noise.
  [[nodiscard]] const Outcome* leader(codegen::Family family) const;
  [[nodiscard]] bool is_within(codegen::Family family, double factor) const;

  Grid grid_;
  Effort effort_;
  std::vector<codegen::Config> required_;
  std::deque<codegen::Config> queue_;
  std::unordered_set<std::string> seen_;
  std::vector<Outcome> outcomes_;
  double spent_seconds_ = 0;
  std::size_t outcomes_at_refill_ = 0;  // Here and beside; 0 before the first refill
};

}  // namespace moejit::tuning
