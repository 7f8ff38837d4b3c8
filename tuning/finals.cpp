#include "tuning/finals.hpp"

#include <algorithm>

namespace moejit::tuning {
namespace {

constexpr int most_rounds = 16;
constexpr double clear_gain = 0.015;
constexpr double rout = 0.1;  // Two rounds that gain this much need no third
constexpr double tolerated_loss = 0.005;

/// The challenger's gain in each round so far, as a logarithm.
struct Gains {
  int rounds = 0;
  double sum = 0;
  double squares = 0;
  double least = HUGE_VAL;

  void add(double holder_us, double challenger_us) {
    const double gain = std::log(holder_us / challenger_us);
    ++rounds;
    sum += gain;
    squares += gain * gain;
    least = std::min(least, gain);
  }

  [[nodiscard]] double mean() const { return sum / rounds; }

  /// How far the mean may be off. Few rounds say little about their own spread, so they get a wider margin.
  [[nodiscard]] double doubt() const {
    const double variance = std::max(squares - sum * mean(), 0.0) / (rounds - 1);
    return (2 + 100.0 / (rounds * rounds)) * std::sqrt(variance / rounds);
  }
};

}  // namespace

bool await_kernels(Trials& trials, int tokens, std::span<const codegen::Config> configs, double deadline) {
  // Counting asks for all of them, so that they compile side by side.
  const auto is_ready = [&](const codegen::Config& config) { return trials.is_ready({tokens, config}); };
  for (; trials.seconds() < deadline; trials.wait()) {
    if (std::ranges::count_if(configs, is_ready) == std::ssize(configs)) return true;
  }
  return false;
}

std::vector<Reading> time_in_turns(Trials& trials, int tokens, std::span<const codegen::Config> configs, int rounds) {
  std::vector<Reading> means(configs.size(), {1, 1});
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t turn = 0; turn < configs.size(); ++turn) {
      const std::size_t index = (turn + round) % configs.size();
      const Reading reading = trials.time({tokens, configs[index]}, round);
      means[index].us *= std::pow(reading.us, 1.0 / rounds);
      means[index].skewed_us *= std::pow(reading.skewed_us, 1.0 / rounds);
    }
  }
  return means;
}

Duel duel(Trials& trials, int tokens, const codegen::Config& holder, const codegen::Config& challenger,
          double deadline) {
  Duel result;
  if (!await_kernels(trials, tokens, std::array{holder, challenger}, deadline)) return result;
  Gains gains;
  Gains first_routing;
  for (int round = 0; round < most_rounds; ++round) {
    if (trials.seconds() >= deadline) return result;
    // Whoever goes second finds the GPU warmer, so they take turns at that too.
    Reading held;
    if (round % 2 == 0) held = trials.time({tokens, holder}, round);
    const Reading rival = trials.time({tokens, challenger}, round);
    if (round % 2 == 1) held = trials.time({tokens, holder}, round);
    if (round == 0) result = {Duel::End::out_of_time, held, rival};
    gains.add(held.score(), rival.score());
    first_routing.add(held.us, rival.us);

    if (gains.mean() < -rout || (gains.rounds >= 2 && gains.mean() < clear_gain / 2)) break;
    const bool is_clear =
        (gains.rounds >= 2 && gains.least > rout) || (gains.rounds >= 3 && gains.mean() - gains.doubt() > clear_gain);
    if (!is_clear) continue;
    result.end = first_routing.mean() > -tolerated_loss ? Duel::End::beaten : Duel::End::held;
    return result;
  }
  result.end = Duel::End::held;
  return result;
}

}  // namespace moejit::tuning
