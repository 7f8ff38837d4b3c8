#include "cli/compile_processes.hpp"

#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <optional>

#include "codegen/error.hpp"
#include "codegen/source.hpp"
#include "runtime/cores.hpp"
#include "tuning/watch.hpp"

namespace moejit::cli {
namespace {

constexpr std::size_t most_compile_processes = 32;  // Each holds an NVRTC of its own

/// Both ends are the same program, so a head goes as its bytes. Two texts follow it.
template <class Head>
struct Message {
  Head head{};
  std::array<std::string, 2> texts{};
};

struct RequestHead {
  codegen::Target target;
  int driver_version = 0;
};

struct ReplyHead {
  Fault fault{};  // 0 for a cubin and its log; else the first text is the message
  int compiler_version = 0;
};

/// Sends or receives all of the bytes. False if the other end has gone.
template <class Transfer>
bool transfer_all(Transfer transfer, int socket, void* data, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t moved = transfer(socket, static_cast<char*>(data) + done, bytes - done, MSG_NOSIGNAL);
    if (moved > 0) {
      done += static_cast<std::size_t>(moved);
    } else if (moved == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

/// `transfer` is send or recv.
template <class Transfer, class Head>
bool transfer_message(Transfer transfer, int socket, Message<Head>& message) {
  if (!transfer_all(transfer, socket, &message.head, sizeof(Head))) return false;
  for (std::string& text : message.texts) {
    std::size_t size = text.size();
    if (!transfer_all(transfer, socket, &size, sizeof size)) return false;
    text.resize(size);
    if (!transfer_all(transfer, socket, text.data(), size)) return false;
  }
  return true;
}

[[noreturn]] void answer_requests(int socket, const runtime::Settings& settings) noexcept {
  // A batch process does not push aside the thread that is timing the GPU when it wakes.
  const sched_param priority{};
  ::sched_setscheduler(0, SCHED_BATCH, &priority);
  std::optional<runtime::Nvrtc> nvrtc;
  codegen::Target opened_for;
  for (Message<RequestHead> request; transfer_message(::recv, socket, request);) {
    const auto& [target, driver_version] = request.head;
    Message<ReplyHead> reply;
    try {
      if (!nvrtc || opened_for != target) nvrtc.emplace(settings, target, driver_version);
      opened_for = target;
      const runtime::Cubin cubin =
          nvrtc->compile({request.texts[0], request.texts[1]}, codegen::compile_options(target));
      reply = {{{}, cubin.compiler_version}, {cubin.bytes, cubin.log}};
    } catch (const Failure& failure) {
      reply = {{failure.fault()}, {failure.what()}};
    }
    transfer_message(::send, socket, reply);
  }
  std::_Exit(0);
}

}  // namespace

CompileProcesses::CompileProcesses(const runtime::Settings& settings) {
  // A container may limit processes or files; those that started do all the work.
  while (processes_.size() < std::min(runtime::usable_cores(), most_compile_processes)) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) break;
    const pid_t id = tuning::fork_follower();
    if (id == 0) answer_requests(ends[1], settings);
    ::close(ends[1]);
    if (id < 0) {
      ::close(ends[0]);
      break;
    }
    processes_.push_back({id, ends[0]});
    idle_sockets_.push_back(ends[0]);
  }
  alive_ = processes_.size();
}

CompileProcesses::~CompileProcesses() {
  for (const Process& process : processes_) ::kill(process.id, SIGKILL);
  for (const Process& process : processes_) {
    ::waitpid(process.id, nullptr, 0);
    ::close(process.socket);
  }
}

void CompileProcesses::serve(runtime::Settings& settings) {
  if (!processes_.empty()) settings.compile = std::bind_front(&CompileProcesses::compile, this);
}

runtime::Cubin CompileProcesses::compile(const runtime::Source& source, const codegen::Target& target,
                                         int driver_version) {
  std::unique_lock lock(mutex_);
  freed_.wait(lock, [this] { return !idle_sockets_.empty() || alive_ == 0; });
  if (alive_ == 0) throw Failure(Fault::no_compiler, "every compiling process has ended; memory may be short");
  const int socket = idle_sockets_.back();
  idle_sockets_.pop_back();
  lock.unlock();

  Message<RequestHead> request{{target, driver_version}, {source.name, source.text}};
  Message<ReplyHead> reply;
  const bool answered = transfer_message(::send, socket, request) && transfer_message(::recv, socket, reply);

  lock.lock();
  if (answered) {
    idle_sockets_.push_back(socket);
  } else {
    --alive_;
  }
  freed_.notify_all();
  if (!answered) throw Failure(Fault::compile, "the process that compiled {} ended without an answer", source.name);
  if (reply.head.fault != Fault{}) throw Failure(reply.head.fault, "{}", reply.texts[0]);
  return {std::move(reply.texts[0]), reply.head.compiler_version, std::move(reply.texts[1])};
}

}  // namespace moejit::cli
