#include "tests/sim/grid.hpp"

#include <cstring>
#include <numeric>
#include <set>

namespace moejit::sim {
namespace {

namespace context = boost::context;

constexpr u32 all_lanes = ~0U;
constexpr std::size_t most_reported_waits = 12;

/// Reuses stacks: faulting in new ones would cost more than most threads do.
struct StackPool {
  static inline std::vector<std::unique_ptr<char[]>> spare;
  const char** low_end;

  [[nodiscard]] context::stack_context allocate() const {
    if (spare.empty()) spare.push_back(std::make_unique_for_overwrite<char[]>(stack_bytes));
    char* stack = spare.back().release();
    spare.pop_back();
    *low_end = stack;
    context::stack_context result;
    result.size = stack_bytes;
    result.sp = stack + stack_bytes;
    return result;
  }
  static void deallocate(context::stack_context& stack) {
    spare.emplace_back(static_cast<char*>(stack.sp) - stack.size);
  }
};

u32 lane_bit(const Thread& thread) { return 1U << thread.index % warp_size; }

}  // namespace

int Grid::run() {
  current = this;
  copy_latency_ = random_scale(14);
  unstarted_blocks_.resize(setup_.blocks / (setup_.kernel.source().paired ? 2 : 1));
  std::iota(unstarted_blocks_.begin(), unstarted_blocks_.end(), 0);
  std::ranges::shuffle(unstarted_blocks_, random_);
  for (u64 resident = 1 + random_() % 4; resident > 0; --resident) start_blocks();

  while (!events_.empty()) {
    const Event event = events_.top();
    events_.pop();
    now_ = event.time;
    event.action();
  }
  if (!running_blocks_.empty()) report_deadlock();
  return promised_launch_;
}

double Grid::random_scale(int octaves) { return std::exp2(std::uniform_real_distribution<>(0, octaves)(random_)); }

void Grid::start_blocks() {
  if (unstarted_blocks_.empty()) return;
  const int index = unstarted_blocks_.back();
  unstarted_blocks_.pop_back();
  if (!setup_.kernel.source().paired) return void(start_block(index));
  const std::shared_ptr<Block> first = start_block(2 * index);
  const std::shared_ptr<Block> second = start_block(2 * index + 1);
  first->partner = second;
  second->partner = first;
}

std::shared_ptr<Block> Grid::start_block(int index) {
  const codegen::KernelSource& source = setup_.kernel.source();
  Block& block = *running_blocks_.emplace_back(std::make_shared<Block>());
  block.index = index;
  block.live_threads = source.threads;
  block.storage.assign(source.shared_bytes + shared_origin, poison);
  block.shared =
      std::span(block.storage)
          .subspan(-reinterpret_cast<std::uintptr_t>(block.storage.data()) % shared_origin, source.shared_bytes);
  block.warps = std::vector<Warp>(source.threads / warp_size);

  const double block_pace = random_scale(4);
  int thread_index = 0;
  for (Warp& warp : block.warps) {
    warp.block = &block;
    warp.pace = block_pace * random_scale(6);
    for (Thread& thread : warp.threads) {
      thread.warp = &warp;
      thread.index = thread_index++;
      thread.finished_launch = setup_.finished_launch;
      thread.fiber = {std::allocator_arg, StackPool{&thread.stack}, [this](context::fiber&& scheduler) {
                        scheduler_ = std::move(scheduler);
                        run_thread();
                        return std::move(scheduler_);
                      }};
    }
    make_runnable(warp, all_lanes);
  }
  return running_blocks_.back();
}

void Grid::run_thread() try {
  setup_.call(setup_.kernel.entry());
  if (!thread().runs.empty()) fail("it exits while TMA is still storing for it");
  --block().live_threads;
  release_pair_if_all_arrived();
  if (block().live_threads > 0) return release_block_if_all_arrived();

  if (block().boxes_in_flight > 0) fail("the block exits while a TMA copy is still writing its shared memory");
  for (const Warp& warp : block().warps) {
    for (const Thread& other : warp.threads) {
      thread().finished_launch = std::max(thread().finished_launch, other.finished_launch);
    }
  }
  signal_dependents();
} catch (const Failure&) {
  failure_ = std::current_exception();
}

void Grid::resume(Thread& thread) {
  thread_ = &thread;
  stack_ = reinterpret_cast<std::uintptr_t>(thread.stack);
  accesses_since_switch_ = 0;
  thread.fiber = std::move(thread.fiber).resume();
  thread_ = nullptr;
  if (failure_) std::rethrow_exception(failure_);
}

void Grid::run_warp(Warp& warp) {
  const u32 lanes = std::exchange(warp.runnable, 0);
  const u64 first = random_();
  const u64 step = first >> 32 | 1;
  for (u64 i = 0; i < warp_size; ++i) {
    Thread& thread = warp.threads[(first + i * step) % warp_size];
    if ((lanes & lane_bit(thread)) != 0) resume(thread);
  }
  if (warp.block->live_threads > 0) return;
  const std::shared_ptr<Block> partner = warp.block->partner.lock();
  running_blocks_.remove(warp.block->shared_from_this());
  if (!partner || partner->live_threads == 0) start_blocks();
}

void Grid::make_runnable(Warp& warp, u32 lanes) {
  if (std::exchange(warp.runnable, warp.runnable | lanes) != 0) return;
  const bool stalls = random_() % 32 == 0;
  events_.push({now_ + warp.pace * random_scale(stalls ? 14 : 2), [this, &warp] { run_warp(warp); }});
}

void Grid::later(std::function<void()> event) {
  events_.push({now_ + copy_latency_ * random_scale(6),
                [alive = block().shared_from_this(), event = std::move(event)] { event(); }});
}

void Grid::suspend(const char* instruction) {
  thread().waits_in = instruction;
  scheduler_ = std::move(scheduler_).resume();
  while (!deadlock_report_.empty()) {
    deadlock_report_ += fmt::format("{} waits in {}\n{}", whereabouts(), instruction, setup_.kernel.stack_trace());
    scheduler_ = std::move(scheduler_).resume();
  }
}

void Grid::yield() {
  make_runnable(warp(), lane_bit(thread()));
  suspend("");
}

void Grid::sleep(Sleepers& sleepers, const char* instruction) {
  sleepers.push_back(thread_);
  suspend(instruction);
}

void Grid::wake(Sleepers& sleepers) {
  for (Thread* sleeper : sleepers) make_runnable(*sleeper->warp, lane_bit(*sleeper));
  sleepers.clear();
}

void Grid::sync_block() {
  block().at_sync.push_back(thread_);
  release_block_if_all_arrived();
  suspend("sync_block");
}

void Grid::release_block_if_all_arrived() {
  Sleepers& threads = block().at_sync;
  if (std::ssize(threads) < block().live_threads) return;
  const int finished = std::ranges::max(threads, {}, &Thread::finished_launch)->finished_launch;
  for (Thread* thread : threads) thread->finished_launch = finished;
  wake(threads);
}

void Grid::sync_pair() {
  block().at_pair_sync.push_back(thread_);
  release_pair_if_all_arrived();
  suspend("sync_pair");
}

void Grid::release_pair_if_all_arrived() {
  const auto has_arrived = [](const Block& one) { return std::ssize(one.at_pair_sync) == one.live_threads; };
  const std::shared_ptr<Block> partner = block().partner.lock();
  if (!has_arrived(block()) || (partner && !has_arrived(*partner))) return;
  wake(block().at_pair_sync);
  if (partner) wake(partner->at_pair_sync);
}

Block& Grid::block_of_rank(int rank) const {
  if (rank == block().index % 2) return block();
  const std::shared_ptr<Block> partner = block().partner.lock();
  if (!partner || partner->live_threads == 0) fail("it reaches into the other block of a pair, which is not running");
  return *partner;
}

bool Grid::join_meeting(const char* instruction, void* operand) {
  Warp& mine = warp();
  if (mine.arrived > 0 && mine.meeting != instruction) {
    fail(fmt::format("it calls {} while other lanes of its warp are in {}", instruction, mine.meeting));
  }
  mine.meeting = instruction;
  mine.operands[thread().index % warp_size] = operand;
  if (++mine.arrived == warp_size) return true;
  suspend(instruction);
  return false;
}

void Grid::end_meeting() {
  Warp& mine = warp();
  const int finished = std::ranges::max_element(mine.threads, {}, &Thread::finished_launch)->finished_launch;
  for (Thread& lane : mine.threads) lane.finished_launch = finished;
  mine.arrived = 0;
  make_runnable(mine, all_lanes);
  suspend("");
}

void Grid::signal_dependents() {
  if (!std::exchange(block().signalled, true)) promised_launch_ = std::max(promised_launch_, thread().finished_launch);
}

std::string Grid::whereabouts() const {
  return fmt::format("block {}, thread {} (warp {})", block().index, thread().index, thread().index / warp_size);
}

void Grid::fail(const std::string& message) const {
  const std::string& name = setup_.kernel.source().name;
  if (thread_ == nullptr) throw Failure(Fault::internal, "{}: {}", name, message);
  throw Failure(Fault::internal, "{}, {}: {}\n{}", name, whereabouts(), message, setup_.kernel.stack_trace());
}

void Grid::report_deadlock() {
  deadlock_report_ = fmt::format("deadlock with {} blocks running and {} not started. One thread of each wait:\n",
                                 running_blocks_.size(), unstarted_blocks_.size());
  std::set<std::tuple<int, int, std::string_view>> reported;
  for (const auto& block : running_blocks_) {
    for (Warp& warp : block->warps) {
      for (Thread& thread : warp.threads) {
        if (!thread.fiber || reported.size() == most_reported_waits) continue;
        if (reported.emplace(block->index, thread.index / (4 * warp_size), thread.waits_in).second) resume(thread);
      }
    }
    for (const auto& [address, barrier] : block->barriers) {
      if (barrier.sleepers.empty()) continue;
      deadlock_report_ += fmt::format(
          "block {}: phase {} of the barrier at shared byte {} lacks {} of {} arrivals and {} bytes\n", block->index,
          barrier.phase, address - shared_origin, barrier.missing_arrivals, barrier.arrivals, barrier.missing_bytes);
    }
  }
  for (const auto& [counter, sleepers] : counter_sleepers_) {
    if (sleepers.empty()) continue;
    deadlock_report_ += fmt::format("the counter at {} is stuck at {}\n", setup_.memory.describe(counter), *counter);
  }
  fail(deadlock_report_);
}

}  // namespace moejit::sim
