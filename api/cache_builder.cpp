#include "api/cache_builder.hpp"

#include "cache/entry.hpp"
#include "codegen/spec.hpp"
#include "tuning/choose.hpp"

namespace moejit::api {
namespace {

namespace fs = std::filesystem;

/// What is built must load wherever this machine's NVRTC's cubins would, so a cached one from a newer NVRTC is a miss.
int oldest_driver_to_serve(const runtime::Settings& settings, const codegen::Target& target) {
  try {
    return settings.no_compile ? 0 : runtime::Nvrtc(settings, target).version();
  } catch (const Failure&) {
    return 0;  // Only a miss needs NVRTC, and that says why there is none
  }
}

/// Makes room for the `needed` kernels. If even they alone pass the limit, it takes back the `added` ones and throws.
void fit_to_limit(const runtime::Settings& settings, const cache::Keys& needed, const cache::Keys& added) {
  const fs::path& folder = settings.cache.writable;
  std::error_code absent;  // As are those that a read-only layer has
  std::uint64_t size = 0;
  for (const std::string& key : needed) {
    const std::uintmax_t bytes = fs::file_size(folder / cache::entry_name(key), absent);
    if (!absent) size += cache::counted_size(bytes);
  }
  if (size > settings.cache.limit) {
    for (const std::string& key : added) fs::remove(folder / cache::entry_name(key), absent);
  }
  settings.check_cache_holds(size);
  cache::prune(folder, settings.cache.limit, needed);
}

}  // namespace

CacheBuilder::Batch& CacheBuilder::batch_for(const codegen::Target& target) {
  for (Batch& batch : batches_) {
    if (batch.compiler.target() == target) return batch;
  }
  runtime::Settings settings = settings_;
  // Pruning waits for the end, when it is known what to spare.
  settings.cache.limit = cache::no_limit;
  settings.log = [this](LogLevel level, std::string_view message) {
    if (level == LogLevel::warning) last_warning_ = message;
    settings_.log(level, message);
  };
  return batches_.emplace_back(std::move(settings), target, oldest_driver_to_serve(settings_, target));
}

void CacheBuilder::add_plan(const Spec& spec, int max_tokens, const codegen::Target& target) {
  codegen::check_buildable(spec, max_tokens);
  for (const runtime::Configs& configs : tuning::known_configs(batch_for(target).compiler, spec, max_tokens)) {
    add(runtime::sources_of(runtime::generate_ranges(spec, target, max_tokens, configs)), target,
        plan_flags(spec, max_tokens));
  }
}

void CacheBuilder::add(std::vector<runtime::Source> sources, const codegen::Target& target,
                       const std::string& build_flags) {
  Batch& batch = batch_for(target);
  for (runtime::Source& source : sources) {
    source.build_flags = build_flags;
    batch.sources.push_back(std::move(source));
  }
}

Stats CacheBuilder::build() {
  Stats stats;
  cache::Keys needed;
  cache::Keys added;
  for (auto& [compiler, sources] : batches_) {
    for (const runtime::Source& source : sources) {
      const std::string key = compiler.key_of(source);
      needed.insert(key);
      if (std::error_code error; !fs::exists(settings_.cache.writable / cache::entry_name(key), error))
        added.insert(key);
    }
    if (!compiler.fill_cache(sources))
      throw Failure(Fault::io, "a kernel was compiled but not stored: {}", last_warning_);
    compiler.forget();
    stats.compiled += compiler.counts().compiled;
    stats.cached += compiler.counts().cached;
  }
  if (stats.compiled > 0) fit_to_limit(settings_, needed, added);
  stats.seconds = seconds_since(start_);
  return stats;
}

}  // namespace moejit::api
