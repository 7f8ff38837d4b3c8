#include "tuning/search.hpp"

#include <algorithm>

#include "codegen/spec.hpp"
#include "tuning/finals.hpp"

namespace moejit::tuning {
namespace {

constexpr double hopeless = 1.1;  // Of the best time so far
constexpr std::size_t compiles_ahead = 64;

constexpr std::size_t most_finalists = 4;
constexpr double finalist_margin = 1.03;
constexpr int playoff_rounds = 3;
// A quick search spends no finals on a gain below this.
constexpr double quick_gain = 0.975;

// What is set aside for the finals: this many trials a range, but no more than this share of the time.
constexpr double final_trials = 24;
constexpr double final_share = 0.4;

class Searcher {
 public:
  Searcher(std::span<Standing> ranges, Trials& trials, double deadline, const OnOutcome& on_outcome)
      : ranges_(ranges),
        trials_(trials),
        deadline_(deadline),
        most_reserved_(final_share * (deadline - trials.seconds())),
        on_outcome_(on_outcome) {}

  void screen() {
    while (trials_.seconds() + reserved_seconds() < deadline_) {
      const std::size_t open = refill();
      if (open == 0) break;
      if (!try_one(compiles_ahead / open)) trials_.wait();
    }
    trials_.stop_compiling();
  }

  [[nodiscard]] Verdict settle(const Standing& range) {
    const codegen::Config& untuned = range.default_config();
    Verdict verdict{.record = {.tokens = range.tokens(), .config = untuned}, .fastest = untuned};
    const auto tried = static_cast<int>(range.outcomes().size());
    if (tried > 0 && range.fastest() == nullptr) {
      const Outcome& first = range.outcomes().front();
      throw Failure(Fault::internal, "none of the {} configs tried at {} tokens passed its check; the first was {}: {}",
                    tried, range.tokens(), to_string(first.trial.config), first.fault);
    }
    const Outcome* holder = range.find(untuned);
    if (tried == 0 || (holder != nullptr && !range.has_tried_required())) return verdict;

    verdict.fastest = playoff(range);
    if (holder == nullptr) {
      verdict.record.config = verdict.fastest;
      verdict.tuned = range.find(verdict.fastest)->reading;
    } else {
      verdict.untuned = verdict.tuned = holder->reading;
      if (verdict.fastest != untuned && !challenge(verdict)) return verdict;
    }
    verdict.record.default_us = verdict.untuned.us;
    verdict.record.tuned_us = verdict.tuned.us;
    verdict.record.candidates_tried = tried;
    return verdict;
  }

  /// The winner at the end of the range below goes on for as many quarters of this range as it keeps winning.
  void hand_over(const Record& below, const Standing& range, Record& record) {
    if (below.candidates_tried == 0 || record.candidates_tried == 0 || 2 * below.tokens != record.tokens) return;
    const std::optional<codegen::Config> rival = range.grid().fitted(below.config);
    if (!rival || rival == record.config || range.has_failed(*rival)) return;
    // Tiles for another token count make another kernel, which this range has tuned for itself.
    const Outcome* own = rival == below.config ? nullptr : range.fastest(rival->family);
    const codegen::Config config = own != nullptr ? own->trial.config : *rival;
    const int step = std::max(below.tokens / 4, 1);
    for (int tokens = below.tokens + step; tokens < record.tokens && config != record.config; tokens += step) {
      if (!await_kernels(trials_, tokens, std::array{config, record.config}, deadline_) ||
          !trials_.check({tokens, config}, record.config).empty() ||
          duel(trials_, tokens, record.config, config, deadline_).end != Duel::End::beaten) {
        return;
      }
      record.lower = {tokens, config};
    }
  }

 private:
  [[nodiscard]] double reserved_seconds() const {
    double seconds = 0;
    for (const Standing& range : ranges_) {
      if (const Outcome* best = range.fastest()) seconds += final_trials * best->seconds;
    }
    return std::min(seconds, most_reserved_);
  }

  /// Returns how many ranges have something left to try.
  std::size_t refill() {
    for (std::size_t i = 0; i < ranges_.size(); ++i) {
      std::vector<const Standing*> beside;
      if (i > 0) beside.push_back(&ranges_[i - 1]);
      if (i + 1 < ranges_.size()) beside.push_back(&ranges_[i + 1]);
      ranges_[i].refill(beside);
    }
    return std::ranges::count_if(ranges_, [](const Standing& range) { return !range.queue().empty(); });
  }

  /// The range that has had the least time goes next, so that one with slow calls cannot starve the others. Every
  /// range's first config is queued for compiling before any range's second.
  bool try_one(std::size_t depth) {
    Standing* neediest = nullptr;
    std::size_t its_place = 0;
    for (std::size_t place = 0; place < depth; ++place) {
      for (Standing& range : ranges_) {
        if (place >= range.queue().size() || !trials_.is_ready({range.tokens(), range.queue()[place]})) continue;
        if (place > 0 && !range.has_tried_required()) continue;
        if (neediest == nullptr || range.spent_seconds() < neediest->spent_seconds()) {
          neediest = &range;
          its_place = place;
        }
      }
    }
    if (neediest == nullptr) return false;

    Outcome outcome{{neediest->tokens(), neediest->queue()[its_place]}};
    const Outcome* first = neediest->first_passed();
    const codegen::Config trusted = (first != nullptr ? *first : outcome).trial.config;
    if (!await_kernels(trials_, neediest->tokens(), {&trusted, 1}, deadline_)) return false;
    const double start = trials_.seconds();
    outcome.fault = trials_.check(outcome.trial, trusted);
    if (outcome.passed()) {
      const double cutoff_us = first != nullptr ? hopeless * neediest->fastest()->reading.us : HUGE_VAL;
      outcome.reading = trials_.time(outcome.trial, 0, cutoff_us);
    }
    outcome.seconds = trials_.seconds() - start;
    on_outcome_(outcome);
    neediest->add(std::move(outcome));
    return true;
  }

  /// Among those that the first readings cannot tell apart.
  [[nodiscard]] codegen::Config playoff(const Standing& range) {
    const std::vector<Outcome> ranking = range.ranking();
    const Outcome& best = ranking.front();
    if (range.effort() == Effort::quick) {
      const Outcome* holder = range.find(range.default_config());
      const bool is_close = holder != nullptr && best.reading.score() > quick_gain * holder->reading.score();
      return (is_close ? *holder : best).trial.config;
    }
    std::vector<codegen::Config> finalists;
    for (const Outcome& one : ranking) {
      if (finalists.size() == most_finalists || one.reading.score() > finalist_margin * best.reading.score()) break;
      finalists.push_back(one.trial.config);
    }
    // The duel that follows matters more.
    const double latest_start = deadline_ - 2 * final_trials * best.seconds;
    if (finalists.size() == 1 || !await_kernels(trials_, range.tokens(), finalists, latest_start)) return finalists[0];
    const std::vector<Reading> readings = time_in_turns(trials_, range.tokens(), finalists, playoff_rounds);
    return finalists[std::ranges::min_element(readings, {}, &Reading::score) - readings.begin()];
  }

  /// Puts the verdict's fastest config against its record's. False if time ran out.
  bool challenge(Verdict& verdict) {
    const Duel result = duel(trials_, verdict.record.tokens, verdict.record.config, verdict.fastest, deadline_);
    if (result.end == Duel::End::beaten) {
      verdict.record.config = verdict.fastest;
      verdict.untuned = result.holder;
      verdict.tuned = result.challenger;
    }
    return result.end != Duel::End::out_of_time;
  }

  std::span<Standing> ranges_;
  Trials& trials_;
  double deadline_;
  double most_reserved_;
  const OnOutcome& on_outcome_;
};

}  // namespace

int most_timed_tokens(const Spec& spec) { return spec.layout == Layout::tokens ? 1 << 14 : 1 << 17; }

std::vector<Standing> open_standings(const Spec& spec, const codegen::Target& target, std::span<const Record> recorded,
                                     Effort effort) {
  std::vector<Standing> ranges;
  for (const Record& record : recorded) {
    // No call in the batched layout has fewer rows than experts.
    if (spec.layout == Layout::batched && record.tokens < codegen::local_experts(spec)) continue;
    const int tokens = std::min(record.tokens, most_timed_tokens(spec));
    if (ranges.empty() || ranges.back().tokens() < tokens) {
      const Grid grid{spec, target, tokens};
      ranges.emplace_back(grid, effort, grid.admits(record.config) ? record.config : grid.fitted(record.config));
    }
  }
  return ranges;
}

void resume(std::span<Standing> ranges, std::span<const Outcome> outcomes) {
  for (Outcome outcome : outcomes) {
    // Only a failure is noted inside a range, and it holds for all of it.
    const auto range = std::ranges::lower_bound(ranges, outcome.trial.tokens, {}, &Standing::tokens);
    if (range == ranges.end() || !range->grid().admits(outcome.trial.config)) continue;
    range->add(std::move(outcome));
  }
}

std::vector<Verdict> search(std::span<Standing> ranges, Trials& trials, double deadline, const OnOutcome& on_outcome) {
  Searcher searcher(ranges, trials, deadline, on_outcome);
  searcher.screen();
  std::vector<Verdict> verdicts;
  for (const Standing& range : ranges) verdicts.push_back(searcher.settle(range));
  for (std::size_t i = 1; i < ranges.size(); ++i) {
    searcher.hand_over(verdicts[i - 1].record, ranges[i], verdicts[i].record);
  }
  return verdicts;
}

Record record_for(std::span<const Verdict> verdicts, const Spec& spec, const codegen::Target& target, int tokens) {
  for (const Verdict& verdict : verdicts) {
    if (verdict.record.tokens == std::min(tokens, most_timed_tokens(spec))) {
      return extended(verdict.record, spec, target, tokens);
    }
  }
  return default_record(spec, target, tokens);
}

}  // namespace moejit::tuning
