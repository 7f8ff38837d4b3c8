#include "runtime/compiler.hpp"

#include <algorithm>
#include <cerrno>

#include "cache/entry.hpp"
#include "cache/file.hpp"
#include "cache/key.hpp"
#include "codegen/error.hpp"
#include "runtime/clock.hpp"
#include "runtime/cores.hpp"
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

Compiler::Compiler(Settings settings, const codegen::Target& target, int driver_version, std::string build_flags)
    : settings_(with_serial_log(std::move(settings))),
      target_(target),
      driver_version_(driver_version),
      build_flags_(std::move(build_flags)),
      options_(codegen::compile_options(target)),
      store_(settings_.cache, settings_.log) {}

std::vector<SharedCubin> Compiler::cubins(std::span<const Source> sources) {
  return cubins_of(obtain_all(sources, Storing::if_possible));
}

bool Compiler::fill_cache(std::span<const Source> sources) {
  cubins_of(obtain_all(sources, Storing::required));
  return !store_refused_;
}

std::vector<Compiler::Attempt> Compiler::attempt(std::span<const Source> sources) {
  return obtain_all(sources, Storing::none);
}

std::vector<SharedCubin> cubins_of(std::span<const Compiler::Attempt> attempts) {
  std::vector<SharedCubin> cubins;
  for (const auto& [cubin, error] : attempts) {
    if (error) std::rethrow_exception(error);
    cubins.push_back(cubin);
  }
  return cubins;
}

void Compiler::forget() {
  const std::scoped_lock lock(mutex_);
  slots_.clear();
}

std::string Compiler::key_of(const Source& source) const {
  return cubin_key(source.text, options_, template_headers_digest());
}

std::vector<Compiler::Attempt> Compiler::obtain_all(std::span<const Source> sources, Storing storing) {
  std::map<std::string_view, Attempt> by_text;
  std::vector<const Source*> distinct;
  for (const Source& source : sources) {
    if (by_text.try_emplace(source.text).second) distinct.push_back(&source);
  }
  // The slowest must not start last, and longer text compiles for longer.
  std::ranges::stable_sort(distinct, std::greater{}, [](const Source* source) { return source->text.size(); });
  on_all_cores(distinct.size(), [&](std::size_t index) {
    if (storing == Storing::required && store_refused_) return;
    Attempt& attempt = by_text.at(distinct[index]->text);
    try {
      attempt.cubin = obtain(*distinct[index], storing);
    } catch (...) {
      attempt.error = std::current_exception();
    }
  });
  std::vector<Attempt> attempts;
  for (const Source& source : sources) attempts.push_back(by_text.at(source.text));
  return attempts;
}

SharedCubin Compiler::obtain(const Source& source, Storing storing) {
  const std::string key = key_of(source);
  const std::shared_ptr<Slot> slot = slot_for(key);
  const std::scoped_lock lock(slot->mutex);
  if (!slot->cubin) read_or_compile(source, key, *slot);
  if (storing != Storing::none && slot->wants_storing) {
    slot->wants_storing = false;
    const std::string arch = target_.arch();
    const StoredKernel kernel{slot->cubin->compiler_version, arch, source.name, slot->cubin->bytes};
    if (!store_.publish_entry(key, payload_of(kernel))) store_refused_ = true;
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
  settings_.log(LogLevel::info,
                fmt::format("compiled {} for {} in {:.2f} s", source.name, target_.arch(), seconds_since(start)));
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
