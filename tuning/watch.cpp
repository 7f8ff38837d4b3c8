#include "tuning/watch.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <memory>
#include <utility>

#include "codegen/error.hpp"

namespace moejit::tuning {
namespace {

static_assert(std::is_trivially_copyable_v<Watch>);

template <std::size_t size>
void copy_text(std::string_view text, std::array<char, size>& to) {
  to[text.copy(to.data(), size - 1)] = '\0';
}

/// SIGALRM ends the process, whatever call it is stuck in. 0 turns the timer off.
void end_process_after(double seconds) {
  const auto microseconds = static_cast<long>(seconds * 1e6);
  const itimerval timer{.it_interval = {}, .it_value = {microseconds / 1000000, microseconds % 1000000}};
  ::setitimer(ITIMER_REAL, &timer, nullptr);
}

void check_call(bool succeeded, std::string_view action) {
  if (!succeeded) throw Failure(Fault::io, "cannot {}: {}", action, std::strerror(errno));
}

std::shared_ptr<Watch> shared_watch() {
  void* memory = ::mmap(nullptr, sizeof(Watch), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  check_call(memory != MAP_FAILED, "share memory with the tuning process");
  return {new (memory) Watch, [](Watch* watch) { ::munmap(watch, sizeof(Watch)); }};
}

}  // namespace

void Watch::note_losses_in(const Journal& journal) { copy_text(journal.file().native(), journal_); }

void Watch::begin(const Trial& trial, double seconds) {
  trial_ = trial;
  limit_seconds_ = seconds;
  end_process_after(seconds);
}

void Watch::end() {
  end_process_after(0);
  limit_seconds_ = 0;
}

void Watch::lose(std::string_view reason) {
  copy_text(reason, reason_);
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

void Watch::run(const std::function<int(Watch&)>& work) {
  // Whoever started the program may have left the signal ignored or blocked.
  std::signal(SIGALRM, SIG_DFL);
  sigset_t alarm;
  ::sigemptyset(&alarm);
  ::sigaddset(&alarm, SIGALRM);
  ::sigprocmask(SIG_UNBLOCK, &alarm, nullptr);
  try {
    const int status = work(*this);
    check_call(std::fflush(stdout) == 0, "write the report");
    std::_Exit(status);
  } catch (const std::exception& error) {
    end();
    lose(error.what());
  }
}

std::string Watch::fault_of(int status) const {
  if (limit_seconds_ == 0) return "";
  if (!WIFSIGNALED(status)) return reason_.data();
  switch (WTERMSIG(status)) {
    case SIGALRM: return fmt::format("it had not ended after {:.1f} s", limit_seconds_);
    case SIGSEGV:
    case SIGBUS:
    case SIGABRT: return fmt::format("it ended its process: {}", ::strsignal(WTERMSIG(status)));
    default: return "";
  }
}

pid_t fork_follower() {
  const pid_t parent = ::getpid();
  std::fflush(nullptr);
  const pid_t child = ::fork();
  // The parent may have died before the request.
  if (child == 0 && (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || ::getppid() != parent)) std::_Exit(EXIT_FAILURE);
  return child;
}

int run_watched(const std::function<int(Watch&)>& work, const Log& log) {
  const std::shared_ptr<Watch> watch = shared_watch();
  std::signal(SIGCHLD, SIG_DFL);  // Ignoring it would discard the child's status
  for (std::string last_loss;;) {
    *watch = {};
    const pid_t child = fork_follower();
    check_call(child >= 0, "start the tuning process");
    if (child == 0) watch->run(work);
    int status = 0;
    while (::waitpid(child, &status, 0) < 0) check_call(errno == EINTR, "wait for the tuning process");

    const Outcome loss{.trial = watch->trial_, .fault = watch->fault_of(status)};
    if (loss.passed()) {
      if (watch->reason_[0] != '\0') throw Failure(Fault::internal, "{}", watch->reason_.data());
      if (WIFEXITED(status)) return WEXITSTATUS(status);
      throw Failure(Fault::internal, "the tuning process was ended ({}); the same command goes on from there",
                    ::strsignal(WTERMSIG(status)));
    }
    warn_of_failure(log, loss);
    const std::string name =
        fmt::format("{} {} {}", watch->journal_.data(), loss.trial.tokens, to_string(loss.trial.config));
    if (std::exchange(last_loss, name) == name)
      throw Failure(Fault::cuda, "the same trial ended tuning twice: {}", loss.fault);
    Journal(watch->journal_.data()).add(loss, 0);
  }
}

void warn_of_failure(const Log& log, const Outcome& outcome) {
  log(LogLevel::warning, fmt::format("tuning drops config {} at {} tokens: {}", to_string(outcome.trial.config),
                                     outcome.trial.tokens, outcome.fault));
}

}  // namespace moejit::tuning
