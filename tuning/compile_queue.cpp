#include "tuning/compile_queue.hpp"

#include <algorithm>

#include "codegen/choice.hpp"
#include "runtime/cores.hpp"

namespace moejit::tuning {

Workers::Workers() {
  try {
    do {
      threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    } while (threads_.size() + 1 < runtime::usable_cores());
  } catch (const std::system_error& error) {
    // A container may limit threads; those that started do all the work.
    if (threads_.empty()) throw Failure(Fault::io, "cannot start a thread to compile on: {}", error.what());
  }
}

Workers::~Workers() {
  for (std::jthread& thread : threads_) thread.request_stop();
}

void Workers::submit(int rank, std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.emplace(rank, std::move(task));
  changed_.notify_one();
}

void Workers::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [this] { return !tasks_.empty(); }) && !stop.stop_requested()) {
    const auto task = tasks_.extract(tasks_.begin());
    lock.unlock();
    task.mapped()();
    lock.lock();
  }
}

CompileQueue::CompileQueue(Workers& workers, int rank, runtime::Compiler& compiler, const Spec& spec, Generate generate)
    : workers_(workers), rank_(rank), compiler_(compiler), spec_(spec), generate_(std::move(generate)) {}

codegen::Program CompileQueue::program_of(const Trial& trial) const {
  return generate_(spec_, target(), trial.config, codegen::token_ranges(trial.tokens).back());
}

std::shared_ptr<CompileQueue::Slot> CompileQueue::slot_for(const codegen::KernelSource& kernel) {
  std::shared_ptr<Slot>& slot = by_text_[kernel.text];
  if (slot) return slot;
  slot = std::make_shared<Slot>();
  const runtime::Source source{kernel.name, kernel.text};
  workers_.submit(rank_, [&compiler = compiler_, source, unless_cancelled = std::weak_ptr(slot)] {
    if (const auto wanted = unless_cancelled.lock()) {
      wanted->attempt = compiler.attempt({&source, 1}).front();
      wanted->done = true;
    }
  });
  return slot;
}

bool CompileQueue::is_ready(const Trial& trial) {
  Slots& slots = by_trial_[{trial.tokens, to_string(trial.config)}];
  if (slots.empty()) {
    for (const codegen::KernelSource& kernel : program_of(trial).kernels) slots.push_back(slot_for(kernel));
  }
  return std::ranges::all_of(slots, [](const auto& slot) { return slot->done.load(); });
}

CompileQueue::Compiled CompileQueue::take(const Trial& trial) {
  by_trial_.erase({trial.tokens, to_string(trial.config)});
  Compiled compiled{program_of(trial), {}};
  for (const codegen::KernelSource& kernel : compiled.program.kernels) {
    compiled.attempts.push_back(by_text_.at(kernel.text)->attempt);
  }
  return compiled;
}

void CompileQueue::cancel() {
  by_trial_.clear();
  std::erase_if(by_text_, [](const auto& entry) { return !entry.second->done; });
}

}  // namespace moejit::tuning
