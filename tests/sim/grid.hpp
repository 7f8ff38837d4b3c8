// One launch in progress: its blocks, warps and threads, and the clock that orders them.
#pragma once

#include <array>
#include <boost/context/fiber.hpp>
#include <functional>
#include <list>
#include <map>
#include <queue>
#include <random>

#include "ptx/wgmma.hpp"
#include "tests/sim/simulator.hpp"

namespace moejit::sim {

using device::u16;
using device::u32;
using device::u64;

inline constexpr int warp_size = 32;
inline constexpr unsigned char poison = 0xFF;  ///< NaN in every float type
/// Dynamic shared memory does not start at address 0 on a GPU either.
inline constexpr u32 shared_origin = 1024;
inline constexpr std::size_t stack_bytes = (128 << 10) + 5 * 64;  ///< Uneven, so that stacks use different cache sets
inline constexpr std::int64_t most_accesses_between_switches = 1 << 26;

template <class T>
using Lanes = std::array<T, warp_size>;

struct Thread;
struct Warp;
struct Block;
using Sleepers = std::vector<Thread*>;

/// Asynchronous operations in the order of issue, and the groups that they were committed in.
template <class Operation>
struct InFlight {
  // Not deques, which allocate even for the many threads that issue nothing.
  std::vector<Operation> operations;
  std::vector<std::size_t> group_ends;
  std::size_t issued = 0;

  void issue(Operation operation) {
    operations.push_back(std::move(operation));
    ++issued;
  }
  void commit() { group_ends.push_back(issued); }
  void finish_first(std::size_t count) {
    auto next = operations.begin();
    for (std::size_t finished = issued - operations.size(); finished < count; ++finished) next++->finish();
    operations.erase(operations.begin(), next);
  }
  void leave_groups(std::size_t pending) {
    if (group_ends.size() <= pending) return;
    finish_first(group_ends[group_ends.size() - pending - 1]);
    group_ends.erase(group_ends.begin(), group_ends.end() - pending);
  }
};

/// Up to sixteen bytes on their way to shared memory. The destination holds poison from issue to finish, and keeps it
/// if the source changed meanwhile: so one run shows what the earliest landing and the latest would each break.
class Copy {
 public:
  /// What `bytes` leaves of `size` is filled with zeros.
  Copy(void* to, const void* from, std::size_t bytes, std::size_t size = 16);
  void finish() const;

 private:
  void* to_;
  const void* from_;
  std::size_t bytes_;
  std::size_t size_;
  std::array<unsigned char, 16> seen_{};
};

/// One warp's quarter of a wgmma. An operand that changes between issue and finish counts as NaN.
struct Product {
  device::ptx::WgmmaOperands operands;
  Lanes<void*> accumulators;
  Lanes<const u32*> fragments;  ///< Null when both operands are in shared memory
  std::vector<u16> seen;
  void finish() const;
};

/// Bytes on their way from shared to global memory. They arrive only when their thread waits for that.
struct Run {
  void* to;
  const unsigned char* from;
  std::vector<unsigned char> seen;
};

struct Thread {
  Warp* warp = nullptr;
  int index = 0;
  int finished_launch = 0;      ///< The last launch that it knows to be over, by a wait or from another thread
  const char* waits_in = "";    ///< Empty unless it is asleep
  const char* stack = nullptr;  ///< The low end
  InFlight<Copy> copies;
  std::vector<Run> runs;
  std::size_t runs_read = 0;
  boost::context::fiber fiber;
};

struct Warp {
  Block* block = nullptr;
  Lanes<Thread> threads;
  u32 runnable = 0;
  double pace = 1;
  const char* meeting = nullptr;
  int arrived = 0;
  Lanes<void*> operands{};
  InFlight<Product> products;
};

struct BarrierState {
  int arrivals = 0;
  int missing_arrivals = 0;
  int missing_bytes = 0;
  int phase = 0;
  int finished_launch = -1;
  Sleepers sleepers;
};

struct Block : std::enable_shared_from_this<Block> {
  int index = 0;
  int live_threads = 0;
  bool signalled = false;
  int boxes_in_flight = 0;
  std::vector<unsigned char> storage;
  std::span<unsigned char> shared;
  Sleepers at_sync;
  Sleepers at_pair_sync;
  std::weak_ptr<Block> partner;  ///< The other block of its pair, while that runs
  std::map<u32, BarrierState> barriers;
  std::vector<Warp> warps;
};

enum class Access { read, write };

class Grid {
 public:
  struct Setup {
    Memory& memory;
    const Module& kernel;
    KernelCall call;
    int blocks;
    int launch;           ///< Counted from 1
    int finished_launch;  ///< The last launch that is sure to be over when this one starts
    u64 seed;
  };
  explicit Grid(const Setup& setup) : setup_(setup), random_(setup.seed), promised_launch_(setup.finished_launch) {}

  /// Returns the last launch that is sure to be over when a dependent launch starts.
  int run();

  // The rest is for the running thread's instructions.
  static inline Grid* current = nullptr;
  [[nodiscard]] const Setup& setup() const { return setup_; }
  [[nodiscard]] Thread& thread() const { return *thread_; }
  [[nodiscard]] Warp& warp() const { return *thread_->warp; }
  [[nodiscard]] Block& block() const { return *thread_->warp->block; }

  /// Adds the kernel, the thread and its source lines to the message.
  [[noreturn]] void fail(const std::string& message) const;

  /// Lets other warps and copies overtake this thread.
  void yield();
  void sleep(Sleepers& sleepers, const char* instruction);
  void wake(Sleepers& sleepers);
  Sleepers& sleepers_on(const int* counter) { return counter_sleepers_[counter]; }
  /// Runs `event` after a copy's random latency, even if the block has exited by then.
  void later(std::function<void()> event);
  void sync_block();
  void sync_pair();
  /// Of this thread's pair.
  [[nodiscard]] Block& block_of_rank(int rank) const;
  void signal_dependents();

  /// Waits for all 32 lanes; `work` then runs once, on every lane's operand.
  template <class Operand, class Work>
  void meet(const char* instruction, Operand& operand, Work work) {
    if (!join_meeting(instruction, &operand)) return;
    work([&all = warp().operands](int lane) -> Operand& { return *static_cast<Operand*>(all[lane]); });
    end_meeting();
  }

  /// Checks a load or store whose address may be in any memory.
  /// Most are on the thread's own stack, so that much is inline.
  void check(const void* address, std::size_t bytes, std::size_t alignment, Access access) {
    const bool on_stack = reinterpret_cast<std::uintptr_t>(address) - stack_ < stack_bytes;
    if (++accesses_since_switch_ > most_accesses_between_switches || !on_stack) {
      check_beyond_stack(address, bytes, alignment, access);
    }
  }
  void check_global(const void* address, std::size_t bytes, std::size_t alignment, Access access);
  void check_shared(const void* address, std::size_t bytes, std::size_t alignment) const;

 private:
  struct Event {
    double time;
    std::function<void()> action;
    bool operator<(const Event& other) const { return time > other.time; }
  };

  void check_beyond_stack(const void* address, std::size_t bytes, std::size_t alignment, Access access);
  double random_scale(int octaves);
  void start_blocks();
  std::shared_ptr<Block> start_block(int index);
  void run_thread();
  void resume(Thread& thread);
  void run_warp(Warp& warp);
  void make_runnable(Warp& warp, u32 lanes);
  void suspend(const char* instruction);
  void release_block_if_all_arrived();
  void release_pair_if_all_arrived();
  bool join_meeting(const char* instruction, void* operand);
  void end_meeting();
  [[noreturn]] void report_deadlock();
  [[nodiscard]] std::string whereabouts() const;

  Setup setup_;
  std::mt19937_64 random_;
  int promised_launch_;
  double now_ = 0;
  double copy_latency_ = 1;
  std::priority_queue<Event> events_;
  std::vector<int> unstarted_blocks_;  ///< Or pairs
  std::list<std::shared_ptr<Block>> running_blocks_;
  std::map<const int*, Sleepers> counter_sleepers_;
  Thread* thread_ = nullptr;
  std::uintptr_t stack_ = 0;  ///< The low end of its stack
  boost::context::fiber scheduler_;
  std::int64_t accesses_since_switch_ = 0;
  std::exception_ptr failure_;
  std::string deadlock_report_;
};

inline Grid& grid() { return *Grid::current; }

}  // namespace moejit::sim
