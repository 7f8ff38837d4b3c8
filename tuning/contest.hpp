// Trials on the GPU: checks and times one layer's configs on a random problem.
#pragma once

#include "runtime/clock.hpp"
#include "runtime/program.hpp"
#include "tuning/check.hpp"
#include "tuning/compile_queue.hpp"
#include "tuning/standing.hpp"
#include "tuning/watch.hpp"

namespace moejit::tuning {

/// Queues every range's first config, then every range's second, and so on, to this depth.
void compile_ahead(CompileQueue& queue, std::span<const Standing> ranges, std::size_t depth);

/// Of a search's time, what the reference may take.
inline constexpr double reference_share = 0.2;

struct ContestOptions {
  Clock::time_point start = Clock::now();  ///< What `seconds` counts from
  double reference_seconds = 0;  ///< Where the reference would take longer, configs are compared with the default
  bool precise = true;           ///< A reading that is not hopeless is the median of several
  bool skewed_too = false;
  std::vector<double> expert_shares{};  ///< Recorded routing, in place of uniform
  Watch* watch = nullptr;               ///< Without one, a kernel's fault is a Failure
  double hang_seconds = 3;              ///< A trial gets this long, and more where calls are slow
};

/// Made, used and destroyed while the device's context is current.
class Contest final : public Trials {
 public:
  /// `ranges` is not empty. Throws a Failure if the problem does not fit the GPU's memory.
  Contest(const runtime::Device& device, const Probe& probe, CompileQueue& queue, std::span<const Standing> ranges,
          ContestOptions options, const Log& log);

  bool is_ready(const Trial& trial) override { return queue_.is_ready(trial); }
  void stop_compiling() override { queue_.cancel(); }
  std::string check(const Trial& trial, const codegen::Config& trusted) override;
  Reading time(const Trial& trial, int round, double cutoff_us) override;
  void wait() override { std::this_thread::sleep_for(std::chrono::milliseconds(2)); }
  [[nodiscard]] double seconds() const override { return seconds_since(options_.start); }

  /// What the calls of round 0 must take on the first routing, for their bytes or for their arithmetic.
  [[nodiscard]] double limit_us(int tokens);

 private:
  /// What a trial is compared with.
  struct Standard {
    Checker checker;
    std::optional<codegen::Config> config;  // None for the reference
  };

  [[nodiscard]] runtime::LoadedProgram load(const Trial& trial);
  [[nodiscard]] const Standard& standard_for(const Trial& trial, const codegen::Config& trusted);
  [[nodiscard]] std::string fault_of(const Trial& trial, const Standard& standard);
  [[nodiscard]] double time_on(Problem& problem, const Launch& launch, int tokens, int round, double cutoff_us) const;
  [[nodiscard]] std::size_t calls_timed(int tokens) const;
  void watched(const Trial& trial, const std::function<void()>& work);

  const runtime::Device& device_;
  CompileQueue& queue_;
  ContestOptions options_;
  Problem problem_;
  std::optional<Problem> skewed_;
  std::map<int, std::shared_ptr<const Standard>> standards_;
  runtime::KernelCache kernels_;
};

}  // namespace moejit::tuning
