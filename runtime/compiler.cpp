#include "runtime/compiler.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <future>
#include <thread>

#include "cache/entry.hpp"
#include "cache/file.hpp"
#include "cache/key.hpp"
#include "codegen/error.hpp"
#include "runtime/driver.hpp"
#include "runtime/stored_kernel.hpp"

namespace moejit::runtime {
namespace {

const std::string& template_headers_digest() {
  static const std::string digest = headers_digest(codegen::template_headers());
  return digest;
}

/// One word for a POSIX shell, whatever the text.
std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? std::string(R"('\'')") : std::string(1, letter);
  return word + "'";
}

/// The likeliest cause of a miss in a container: a volume that is not mounted, or files that only their builder may
/// read.
std::string unreadable_layers(const cache::Layers& layers, const std::string& key) {
  std::string text;
  for (const std::filesystem::path& folder : layers.read_only) {
    const std::filesystem::path entry = folder / cache::entry_name(key);
    std::error_code error;
    if (!std::filesystem::is_directory(folder / ".", error)) {
      text += fmt::format(" (the read-only cache {} cannot be opened: {})", folder.native(), error.message());
    } else if (!cache::read_file(entry) && errno == EACCES) {
      text += fmt::format(" (this user may not read {})", entry.native());
    }
  }
  return text;
}

/// Callers' log functions need no lock of their own.
Settings with_serial_log(Settings settings) {
  settings.log = [log = std::move(settings.log), mutex = std::make_shared<std::mutex>()](LogLevel level,
                                                                                         std::string_view message) {
    const std::scoped_lock lock(*mutex);
    log(level, message);
  };
  return settings;
}

/// NVRTC parses one source at a time, under a lock, and each takes longer than this. So threads that start this far
/// apart lose nothing, and they queue in order: started together, the slowest kernel could be parsed last.
constexpr std::chrono::milliseconds thread_spacing(15);

/// Starts `task(0)` to `task(count - 1)` in order. Quick tasks, such as hits, need only one thread. None may throw.
void on_all_cores(std::size_t count, const std::function<void(std::size_t)>& task) {
  std::atomic<std::size_t> next = 0;
  std::promise<void> last_started;
  const std::future<void> all_started = last_started.get_future();
  const auto work = [&] {
    for (std::size_t index = next++; index < count; index = next++) {
      if (index + 1 == count) last_started.set_value();
      task(index);
    }
  };
  std::vector<std::jthread> helpers;
  try {
    for (std::size_t threads = std::min(count, usable_cores()); threads > 1; --threads) {
      helpers.emplace_back(work);
      if (all_started.wait_for(thread_spacing) == std::future_status::ready) break;
    }
  } catch (const std::system_error&) {
    // A container may limit threads; those that started do all the work.
  }
  work();
}

}  // namespace

std::vector<Source> sources_of(std::span<const codegen::Program> programs) {
  std::vector<Source> sources;
  for (const codegen::Program& program : programs) {
    for (const codegen::KernelSource& kernel : program.kernels) sources.push_back({kernel.name, kernel.text});
  }
  return sources;
}

std::string headers_digest(std::span<const codegen::Header> headers) {
  std::vector<std::string_view> parts;
  for (const codegen::Header& header : headers) parts.insert(parts.end(), {header.name, header.text});
  return cache::digest(parts);
}

std::string cubin_key(std::string_view text, std::span<const std::string> options, std::string_view headers_digest) {
  std::vector<std::string_view> parts = {"cubin 1", text, headers_digest};
  parts.insert(parts.end(), options.begin(), options.end());
  return cache::digest(parts);
}

std::size_t usable_cores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : std::thread::hardware_concurrency();
}

std::string flags_of(const Spec& spec) {
  const auto all_flags = [](const Spec& any) {
    std::vector<std::string> flags;
    codegen::for_each_field(any, [&]<class T>(std::string name, const T& value) {
      std::ranges::replace(name, '_', '-');
      if constexpr (std::is_same_v<T, bool>) {
        flags.push_back((value ? "--" : "--no-") + name);
      } else if constexpr (std::is_enum_v<T>) {
        flags.push_back(fmt::format("--{} {}", name, codegen::name_of(value)));
      } else {
        flags.push_back(fmt::format("--{} {}", name, value));
      }
    });
    return flags;
  };
  const std::vector<std::string> defaults = all_flags(Spec{});
  std::vector<std::string> flags = all_flags(spec);
  std::erase_if(flags, [&](const std::string& flag) { return std::ranges::count(defaults, flag) > 0; });
  return fmt::to_string(fmt::join(flags, " "));
}

Compiler::Compiler(Settings settings, const codegen::Target& target, int driver_version, std::string build_flags)
    : settings_(with_serial_log(std::move(settings))),
      target_(target),
      driver_version_(driver_version),
      build_flags_(std::move(build_flags)),
      options_(codegen::compile_options(target)),
      store_(settings_.cache, settings_.log) {}

std::vector<SharedCubin> Compiler::cubins(std::span<const Source> sources) {
  std::vector<SharedCubin> result;
  for (const Attempt& attempt : obtain_all(sources, Clock::time_point::max(), true)) {
    if (attempt.error) std::rethrow_exception(attempt.error);
    result.push_back(attempt.cubin);
  }
  return result;
}

std::vector<Compiler::Attempt> Compiler::attempt(std::span<const Source> sources, Clock::time_point deadline) {
  return obtain_all(sources, deadline, false);
}

void Compiler::forget() {
  const std::scoped_lock lock(mutex_);
  slots_.clear();
}

std::string Compiler::key_of(const Source& source) const {
  return cubin_key(source.text, options_, template_headers_digest());
}

Compiler::Counts Compiler::counts() const { return {.compiled = compiled_, .cached = cached_, .unstored = unstored_}; }

std::vector<Compiler::Attempt> Compiler::obtain_all(std::span<const Source> sources, Clock::time_point deadline,
                                                    bool keep) {
  std::map<std::string_view, Attempt> by_text;
  std::vector<const Source*> distinct;
  for (const Source& source : sources) {
    if (by_text.try_emplace(source.text).second) distinct.push_back(&source);
  }
  // Where all of them are needed, the slowest must not start last. Longer text compiles for longer.
  if (deadline == Clock::time_point::max()) {
    std::ranges::stable_sort(distinct, std::greater{}, [](const Source* source) { return source->text.size(); });
  }
  on_all_cores(distinct.size(), [&](std::size_t index) {
    Attempt& attempt = by_text.at(distinct[index]->text);
    try {
      if (Clock::now() < deadline) attempt.cubin = obtain(*distinct[index], keep);
    } catch (...) {
      attempt.error = std::current_exception();
    }
  });
  std::vector<Attempt> attempts;
  for (const Source& source : sources) attempts.push_back(by_text.at(source.text));
  return attempts;
}

SharedCubin Compiler::obtain(const Source& source, bool keep) {
  const std::string key = key_of(source);
  const std::shared_ptr<Slot> slot = slot_for(key);
  const std::scoped_lock lock(slot->mutex);
  if (!slot->cubin) read_or_compile(source, key, *slot);
  if (keep && slot->wants_storing) {
    slot->wants_storing = false;
    const std::string label = fmt::format("{} {} {}\n", slot->cubin->compiler_version, target_.arch(), source.name);
    if (!store_.publish_entry(key, label + slot->cubin->bytes)) ++unstored_;
  }
  return slot->cubin;
}

std::shared_ptr<Compiler::Slot> Compiler::slot_for(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Slot>& slot = slots_[key];
  if (!slot) slot = std::make_shared<Slot>();
  return slot;
}

void Compiler::read_or_compile(const Source& source, const std::string& key, Slot& slot) {
  std::string why_missed = "is not in the cache, or is damaged there";
  std::string preparation;
  const bool found = store_.find_entry(key, [&](std::string_view payload) {
    const StoredKernel cubin = stored_kernel(payload);
    if (!driver_accepts(driver_version_, cubin.compiler_version)) {
      why_missed = fmt::format("is cached from NVRTC {}, too new for a driver for CUDA {}",
                               version_text(cubin.compiler_version), version_text(driver_version_));
      preparation = fmt::format("name an NVRTC {} in MOEJIT_NVRTC and ", driver_version_ / 1000);
      return false;
    }
    slot.cubin = std::make_shared<const Cubin>(Cubin{std::string(cubin.cubin), cubin.compiler_version, {}});
    return true;
  });
  if (found) {
    ++cached_;
    return;
  }
  const Clock::time_point start = Clock::now();
  if (!settings_.no_compile) store_.expect_entries();
  why_missed += unreadable_layers(settings_.cache, key);
  try {
    require_nvrtc(fmt::format("kernel {} for {} (entry {}) {}", source.name, target_.arch(), key, why_missed));
  } catch (const Failure& failure) {
    throw Failure(failure.fault(), "{}. To build it ahead of time, {}run `{}`", failure.what(), preparation,
                  build_command(source));
  }
  slot.cubin = std::make_shared<const Cubin>(settings_.compile ? settings_.compile(source, target_, driver_version_)
                                                               : nvrtc_->compile(source, options_));
  slot.wants_storing = true;
  ++compiled_;
  settings_.log(LogLevel::info, fmt::format("compiled {} for {} in {:.2f} s", source.name, target_.arch(),
                                            std::chrono::duration<double>(Clock::now() - start).count()));
}

void Compiler::require_nvrtc(std::string_view need) {
  if (settings_.no_compile) throw Failure(Fault::no_compiler, "{}, and compiling is turned off", need);
  const std::scoped_lock lock(mutex_);
  try {
    if (!nvrtc_) nvrtc_.emplace(settings_, target_, driver_version_);
  } catch (const Failure& failure) {
    throw Failure(failure.fault(), "{}, and {}", need, failure.what());
  }
}

std::string Compiler::build_command(const Source& source) const {
  std::string command =
      fmt::format("moejit build {} --arch {}{}", source.build_flags.empty() ? build_flags_ : source.build_flags,
                  target_.arch(), target_.portable ? " --portable" : "");
  // A folder that somebody chose holds the records that decide the kernels, and is where they are looked for.
  const cache::Layers& layers = settings_.cache;
  if (!layers.writable.empty() && !layers.must_be_private) {
    command += " --cache " + shell_word(layers.writable.native());
  } else if (layers.writable.empty() && !layers.read_only.empty()) {
    command += " --cache " + shell_word(layers.read_only.front().native());
  }
  return command;
}

}  // namespace moejit::runtime
