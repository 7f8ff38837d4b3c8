// NVRTC parses one source at a time in a process, whatever its threads, so only several processes keep all cores busy.
#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <mutex>
#include <vector>

#include "runtime/nvrtc.hpp"

namespace moejit::cli {

/// They end when this is destroyed, or with the thread that made it.
class CompileProcesses {
 public:
  /// The caller must have one thread and must not have used CUDA or NVRTC.
  explicit CompileProcesses(const runtime::Settings& settings);
  CompileProcesses(const CompileProcesses&) = delete;
  CompileProcesses& operator=(const CompileProcesses&) = delete;
  ~CompileProcesses();

  /// Has Compilers with these settings compile here. They must not outlive this.
  void serve(runtime::Settings& settings);

 private:
  struct Process {
    pid_t id;
    int socket;
  };

  runtime::Cubin compile(const runtime::Source& source, const codegen::Target& target, int driver_version);

  std::vector<Process> processes_;
  std::mutex mutex_;  // Guards what follows
  std::condition_variable freed_;
  std::vector<int> idle_sockets_;
  std::size_t alive_ = 0;
};

}  // namespace moejit::cli
