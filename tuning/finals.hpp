// Timing configs in turns. The best of many noisy readings flatters its config, and a GPU's clock drifts, so only
// readings taken side by side decide.
#pragma once

#include <span>
#include <vector>

#include "tuning/trials.hpp"

namespace moejit::tuning {

/// Waits for the configs' kernels. False if the deadline comes first.
[[nodiscard]] bool await_kernels(Trials& trials, int tokens, std::span<const codegen::Config> configs, double deadline);

/// Each config's geometric mean over the rounds. Their kernels must be ready.
[[nodiscard]] std::vector<Reading> time_in_turns(Trials& trials, int tokens, std::span<const codegen::Config> configs,
                                                 int rounds);

struct Duel {
  enum class End : int { out_of_time, held, beaten } end = End::out_of_time;
  Reading holder{};  ///< Both are those of the first round
  Reading challenger{};
};

/// The holder is beaten only by a gain of 1.5% that stands clear of the noise, and never by a config that loses on the
/// first routing to gain on the skewed one.
[[nodiscard]] Duel duel(Trials& trials, int tokens, const codegen::Config& holder, const codegen::Config& challenger,
                        double deadline);

}  // namespace moejit::tuning
