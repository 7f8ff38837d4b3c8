// Compiling in the background, for one layer after another.
#pragma once

#include <condition_variable>
#include <functional>
#include <thread>

#include "runtime/compiler.hpp"
#include "tuning/trials.hpp"

namespace moejit::tuning {

/// A thread for every core but the one that drives the GPU. Destroying it waits for the tasks that have started.
class Workers {
 public:
  Workers();
  ~Workers();

  /// The lowest rank goes first, and then the earliest. The task must not throw.
  void submit(int rank, std::function<void()> task);

 private:
  void work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::multimap<int, std::function<void()>> tasks_;
  std::vector<std::jthread> threads_;  // Last, so that they are joined first
};

using Generate = std::function<codegen::Program(const Spec&, const codegen::Target&, const codegen::Config&, int)>;

/// One layer's kernels, each compiled once. For one thread; the compiler must outlive the workers.
class CompileQueue {
 public:
  CompileQueue(Workers& workers, int rank, runtime::Compiler& compiler, const Spec& spec,
               Generate generate = codegen::generate);

  struct Compiled {
    codegen::Program program;
    std::vector<runtime::Compiler::Attempt> attempts;  ///< Parallel to its kernels
  };

  /// The first asking queues its kernels.
  bool is_ready(const Trial& trial);
  /// Of a trial that is ready.
  [[nodiscard]] Compiled take(const Trial& trial);
  /// Drops the kernels that are not compiled yet.
  void cancel();

  [[nodiscard]] const Spec& spec() const { return spec_; }
  [[nodiscard]] const codegen::Target& target() const { return compiler_.target(); }

 private:
  struct Slot {
    runtime::Compiler::Attempt attempt;
    std::atomic<bool> done = false;
  };
  using Slots = std::vector<std::shared_ptr<Slot>>;

  [[nodiscard]] codegen::Program program_of(const Trial& trial) const;
  std::shared_ptr<Slot> slot_for(const codegen::KernelSource& kernel);

  Workers& workers_;
  int rank_;
  runtime::Compiler& compiler_;
  Spec spec_;
  Generate generate_;
  std::map<std::string, std::shared_ptr<Slot>> by_text_;
  std::map<std::pair<int, std::string>, Slots> by_trial_;
};

}  // namespace moejit::tuning
