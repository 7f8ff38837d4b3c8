// Source to cubins: from memory, else from the cache's layers, else from NVRTC on all usable cores. It needs no GPU.
#pragma once

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "codegen/source.hpp"
#include "runtime/nvrtc.hpp"

namespace moejit::runtime {

using SharedCubin = std::shared_ptr<const Cubin>;

/// Every kernel of every program, in order and with repeats.
[[nodiscard]] std::vector<Source> sources_of(std::span<const codegen::Program> programs);

[[nodiscard]] std::string headers_digest(std::span<const codegen::Header> headers);

/// Covers the text, the template headers and the options, which name the architecture.
[[nodiscard]] std::string cubin_key(std::string_view text, std::span<const std::string> options,
                                    std::string_view headers_digest);

/// Safe to share between threads.
class Compiler {
 public:
  /// Distinct kernels so far.
  struct Counts {
    int compiled = 0;
    int cached = 0;
  };

  /// It has a cubin or an error.
  struct Attempt {
    SharedCubin cubin;
    std::exception_ptr error;
  };

  /// Pass `driver().version` when the cubins are to be loaded in this process. A miss names the `moejit build`
  /// command that mends it, of which `build_flags` are all but the target's.
  Compiler(Settings settings, const codegen::Target& target, int driver_version = 0, std::string build_flags = "MODEL");

  /// One cubin for each source, all of them kept in the writable cache. Throws the first Failure.
  std::vector<SharedCubin> cubins(std::span<const Source> sources);

  /// The same, where storing them is the whole job: false as soon as the cache refuses one, with the reason in the log.
  [[nodiscard]] bool fill_cache(std::span<const Source> sources);

  /// For tuning candidates. What it compiles stays in memory, and reaches the disk only if `cubins` later asks for it.
  std::vector<Attempt> attempt(std::span<const Source> sources);

  /// Throws a Failure with Fault::no_compiler, whose message starts with `need`, if nothing could be compiled.
  void require_nvrtc(std::string_view need);

  /// Drops the cubins held in memory.
  void forget();

  /// The cache's key for this source.
  [[nodiscard]] std::string key_of(const Source& source) const;
  [[nodiscard]] Counts counts() const { return {compiled_, cached_}; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const codegen::Target& target() const { return target_; }
  [[nodiscard]] const cache::Store& store() const { return store_; }

 private:
  enum class Storing : int { none, if_possible, required };

  /// One kernel. A thread that wants what another is compiling waits here, and does not compile it again.
  struct Slot {
    std::mutex mutex;
    SharedCubin cubin;
    bool wants_storing = false;
  };

  std::vector<Attempt> obtain_all(std::span<const Source> sources, Storing storing);
  SharedCubin obtain(const Source& source, Storing storing);
  std::shared_ptr<Slot> slot_for(const std::string& key);
  void read_or_compile(const Source& source, const std::string& key, Slot& slot);
  [[nodiscard]] std::string build_command(const Source& source) const;

  Settings settings_;
  codegen::Target target_;
  int driver_version_;
  std::string build_flags_;
  std::vector<std::string> options_;
  cache::Store store_;

  std::atomic<int> compiled_ = 0;
  std::atomic<int> cached_ = 0;
  std::atomic<bool> store_refused_ = false;

  std::mutex mutex_;  // Guards what follows
  std::optional<Nvrtc> nvrtc_;
  std::map<std::string, std::shared_ptr<Slot>> slots_;
};

/// Rethrows the first error.
std::vector<SharedCubin> cubins_of(std::span<const Compiler::Attempt> attempts);

}  // namespace moejit::runtime
