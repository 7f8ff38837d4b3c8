#include "runtime/settings.hpp"

#include <strings.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <sstream>
#include <string>

#include "codegen/error.hpp"

namespace moejit::runtime {
namespace {

/// Empty when unset, and in a setuid program.
std::string variable(const char* name) {
  const char* value = ::secure_getenv(name);
  return value != nullptr ? value : "";
}

bool is_one_of(const std::string& value, std::initializer_list<const char*> words) {
  return std::ranges::any_of(words, [&](const char* word) { return ::strcasecmp(value.c_str(), word) == 0; });
}

bool flag(const char* name, bool when_unset, std::string_view choices = "0 or 1") {
  const std::string value = variable(name);
  if (value.empty()) return when_unset;
  if (is_one_of(value, {"1", "on", "true", "yes"})) return true;
  if (is_one_of(value, {"0", "off", "false", "no"})) return false;
  throw Failure(Fault::invalid_argument, "{} is '{}'; use {}", name, value, choices);
}

Log log_from_environment() {
  const std::string wanted = variable("MOEJIT_LOG");
  const bool only_warnings = is_one_of(wanted, {"warning"});
  if (!is_one_of(wanted, {"warning", "info"}) && !flag("MOEJIT_LOG", false, "0, warning or info")) return discard_log;
  return [only_warnings](LogLevel level, std::string_view message) {
    if (only_warnings && level != LogLevel::warning) return;
    std::fputs(fmt::format("moejit: {}{}\n", level == LogLevel::warning ? "warning: " : "", message).c_str(), stderr);
  };
}

std::filesystem::path default_cache_dir() {
  // The XDG Base Directory Specification says to ignore a relative path.
  if (const std::filesystem::path root = variable("XDG_CACHE_HOME"); root.is_absolute()) return root / "moejit";
  if (const std::filesystem::path home = variable("HOME"); home.is_absolute()) return home / ".cache" / "moejit";
  return {};
}

}  // namespace

void Settings::set_cache_path(std::string_view folders) {
  cache.read_only.clear();
  std::istringstream list{std::string(folders)};
  for (std::string folder; std::getline(list, folder, ':');) {
    if (!folder.empty()) cache.read_only.emplace_back(folder);
  }
}

void Settings::check_cache_holds(std::uint64_t bytes) const {
  if (bytes <= cache.limit) return;
  throw Failure(Fault::io, "these kernels take {}, and the cache's limit is {}; raise MOEJIT_CACHE_LIMIT",
                cache::size_text(bytes), cache::size_text(cache.limit));
}

std::uint64_t parse_limit(std::string_view name, std::string_view text) {
  if (const auto bytes = cache::parse_size(text)) return *bytes;
  throw Failure(Fault::invalid_argument, "{} is '{}'; write a size such as 500MB or 2GiB, or none", name, text);
}

Settings settings_from_environment() {
  Settings settings;
  settings.cache = {.writable = default_cache_dir(), .must_be_private = true};
  if (const std::string folder = variable("MOEJIT_CACHE_DIR"); !folder.empty()) settings.set_cache_dir(folder);
  settings.set_cache_path(variable("MOEJIT_CACHE_PATH"));
  if (const std::string limit = variable("MOEJIT_CACHE_LIMIT"); !limit.empty()) {
    settings.cache.limit = parse_limit("MOEJIT_CACHE_LIMIT", limit);
  }
  settings.tune = flag("MOEJIT_TUNE", settings.tune);
  settings.no_compile = flag("MOEJIT_NO_COMPILE", settings.no_compile);
  settings.nvrtc = variable("MOEJIT_NVRTC");
  settings.cuda_home = variable("CUDA_HOME");
  settings.log = log_from_environment();
  return settings;
}

}  // namespace moejit::runtime
