#include "tuning/standing.hpp"

#include <algorithm>
#include <utility>

#include "codegen/choice.hpp"

namespace moejit::tuning {
namespace {

using codegen::Config;
using codegen::Family;

// Each is a factor on the range's best time.
constexpr double worth_candidates = 1.3;  // A family whose first candidates are slower gets no more of them
constexpr double worth_steps = 1.1;
constexpr double worth_few_token_grid = 2;
constexpr double real_gain = 0.993;

}  // namespace

Standing::Standing(const Grid& grid, Effort effort, std::optional<Config> recorded)
    : grid_(grid), effort_(effort), required_{codegen::default_config(grid.spec, grid.target, grid.tokens)} {
  if (recorded) required_.push_back(*recorded);
  enqueue(required_);
  if (effort == Effort::quick) {
    enqueue_rivals();
  } else {
    enqueue(codegen::candidate_configs(grid.spec, grid.target, grid.tokens));
  }
  if (effort == Effort::exhaustive) enqueue(grid.all_with_equal_tiles());
}

void Standing::enqueue(std::span<const Config> configs) {
  for (const Config& config : configs) {
    if (seen_.insert(to_string(config)).second) queue_.push_back(config);
  }
}

/// Of the default's family, the next candidate and the next that has neither of its tiles. Other families come in
/// with the winners of the ranges on both sides.
void Standing::enqueue_rivals() {
  const Config& untuned = default_config();
  std::vector<Config> rivals = codegen::candidate_configs(grid_.spec, grid_.target, grid_.tokens);
  std::erase_if(rivals, [&](const Config& config) { return config.family != untuned.family || config == untuned; });
  if (rivals.empty()) return;
  enqueue({rivals.data(), 1});
  const auto unlike = std::find_if(rivals.begin() + 1, rivals.end(), [&](const Config& config) {
    return config.up != untuned.up && config.down != untuned.down;
  });
  if (unlike != rivals.end()) enqueue({&*unlike, 1});
}

void Standing::add(Outcome outcome) {
  const Config config = outcome.trial.config;
  seen_.insert(to_string(config));
  spent_seconds_ += outcome.seconds;
  auto behind = std::ranges::find(queue_, config);
  if (behind != queue_.end()) behind = queue_.erase(behind);
  const Outcome* best = fastest();
  // A reading that was cut short must still rank behind those that were not.
  if (Reading& reading = outcome.reading; best != nullptr && reading.skewed_us == 0) {
    reading.skewed_us = reading.us * best->reading.skewed_us / best->reading.us;
  }
  const auto earlier = std::ranges::find(outcomes_, config, [](const Outcome& one) { return one.trial.config; });
  if (earlier == outcomes_.end()) {
    outcomes_.push_back(std::move(outcome));
  } else if (earlier->passed()) {
    *earlier = std::move(outcome);
  }
  const bool queue_holds_candidates = effort_ != Effort::exhaustive && outcomes_at_refill_ == 0;
  const bool family_is_slow = fastest(config.family) != nullptr && !is_within(config.family, worth_candidates);
  if (!queue_holds_candidates || !has_tried_required() || !family_is_slow) return;
  // Drops the family's configs behind this one. Those ahead of it are more promising, and only compiled more slowly.
  const auto is_of_family = [&](const Config& other) { return other.family == config.family; };
  queue_.erase(std::remove_if(behind, queue_.end(), is_of_family), queue_.end());
}

void Standing::refill(std::span<const Standing* const> beside) {
  std::size_t known = outcomes_.size();
  for (const Standing* other : beside) known += other->queue_.empty() ? other->outcomes_.size() : 0;
  if (!queue_.empty() || std::exchange(outcomes_at_refill_, known) == known) return;

  for (const Standing* other : beside) {
    const Outcome* best = other->queue_.empty() ? other->fastest() : nullptr;
    if (best == nullptr) continue;
    if (const auto config = grid_.fitted(other->leader(best->trial.config.family)->trial.config))
      enqueue({&*config, 1});
  }
  if (!queue_.empty() || effort_ == Effort::quick) return;
  for (std::size_t index = 0; index < codegen::names<Family>.size(); ++index) {
    const auto family = static_cast<Family>(index);
    if (is_within(family, worth_steps)) enqueue(grid_.neighbours(leader(family)->trial.config));
    if (effort_ == Effort::exhaustive && is_within(family, worth_candidates)) {
      enqueue(grid_.all_with_one_tile_of(leader(family)->trial.config));
    }
  }
  if (queue_.empty()) enqueue_few_token_grid();
}

/// These kernels' times jump with the number of blocks that an SM holds, so steps alone miss their best tiles.
void Standing::enqueue_few_token_grid() {
  if (!is_within(Family::few, worth_few_token_grid)) return;
  std::vector<Config> configs = grid_.all_with_equal_tiles();
  std::erase_if(configs, [](const Config& config) { return config.family != Family::few; });
  enqueue(configs);
  if (queue_.empty()) enqueue(grid_.all_with_one_tile_of(leader(Family::few)->trial.config));
}

bool Standing::has_tried_required() const {
  return std::ranges::none_of(required_, [&](const Config& config) { return std::ranges::count(queue_, config) > 0; });
}

bool Standing::has_failed(const Config& config) const {
  return std::ranges::any_of(outcomes_,
                             [&](const Outcome& one) { return !one.passed() && one.trial.config == config; });
}

const Outcome* Standing::find(const Config& config) const {
  const auto found =
      std::ranges::find_if(outcomes_, [&](const Outcome& one) { return one.passed() && one.trial.config == config; });
  return found == outcomes_.end() ? nullptr : &*found;
}

const Outcome* Standing::first_passed() const {
  const auto found = std::ranges::find_if(outcomes_, &Outcome::passed);
  return found == outcomes_.end() ? nullptr : &*found;
}

const Outcome* Standing::best_by(std::optional<Family> family, double margin) const {
  const Outcome* best = nullptr;
  for (const Outcome& one : outcomes_) {
    if (!one.passed() || (family && one.trial.config.family != family)) continue;
    if (best == nullptr || one.reading.score() < margin * best->reading.score()) best = &one;
  }
  return best;
}

const Outcome* Standing::fastest(std::optional<Family> family) const { return best_by(family, 1); }

const Outcome* Standing::leader(Family family) const { return best_by(family, real_gain); }

bool Standing::is_within(Family family, double factor) const {
  const Outcome* best = fastest(family);
  return best != nullptr && best->reading.score() <= factor * fastest()->reading.score();
}

std::vector<Outcome> Standing::ranking() const {
  std::vector<Outcome> passed;
  std::ranges::copy_if(outcomes_, std::back_inserter(passed), &Outcome::passed);
  std::ranges::stable_sort(passed, {}, [](const Outcome& one) { return one.reading.score(); });
  return passed;
}

}  // namespace moejit::tuning
