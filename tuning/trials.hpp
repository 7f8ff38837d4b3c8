// What a search asks of the GPU and the compilers, so that the search itself touches neither.
#pragma once

#include <cmath>
#include <string>

#include "codegen/config.hpp"

namespace moejit::tuning {

/// A config at one token count, built for the whole range that the count is in.
struct Trial {
  int tokens = 0;
  codegen::Config config{};
};

/// Microseconds a call.
struct Reading {
  double us = 0;         ///< On uniform routing, or on the recorded one
  double skewed_us = 0;  ///< 0 where that is not timed

  [[nodiscard]] double score() const { return skewed_us > 0 ? std::sqrt(us * skewed_us) : us; }
};

struct Outcome {
  Trial trial;
  Reading reading{};
  std::string fault{};  ///< Empty if it compiled, ran and gave the right result
  double seconds = 0;   ///< What finding this out took

  [[nodiscard]] bool passed() const { return fault.empty(); }
};

class Trials {
 public:
  virtual ~Trials() = default;

  /// Whether its compile has ended, well or badly. The first asking queues it. Never blocks.
  virtual bool is_ready(const Trial& trial) = 0;
  /// Drops the compiles that have not started.
  virtual void stop_compiling() = 0;
  /// Why it does not compile, run or give the right result; else empty. `trusted` has passed, or is the trial's own.
  virtual std::string check(const Trial& trial, const codegen::Config& trusted) = 0;
  /// Only of a trial that passed. Each round has other routing. Above `cutoff_us` the reading is rough, and has no
  /// skewed time.
  virtual Reading time(const Trial& trial, int round, double cutoff_us = HUGE_VAL) = 0;

  /// Gives the compilers a moment.
  virtual void wait() = 0;
  [[nodiscard]] virtual double seconds() const = 0;
};

}  // namespace moejit::tuning
