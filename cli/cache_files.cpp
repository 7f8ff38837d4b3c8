#include "cli/cache_files.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <list>
#include <nlohmann/json.hpp>
#include <set>

#include "cache/entry.hpp"
#include "cache/file.hpp"
#include "tuning/record_file.hpp"

namespace moejit::cli {
namespace {

namespace fs = std::filesystem;

/// Follows links, as a plan does, but enters no folder twice. What is hidden is other programs': macOS puts ._1.json
/// beside 1.json, and Jupyter keeps old copies in .ipynb_checkpoints.
std::set<fs::path> json_files_under(const fs::path& top) {
  std::set<fs::path> files;
  std::set<fs::path> entered;
  for (std::set<fs::path> waiting{top}; !waiting.empty();) {
    const fs::path folder = waiting.extract(waiting.begin()).value();
    if (!entered.insert(fs::canonical(folder)).second) continue;
    for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
      if (file.path().filename().native().starts_with('.')) continue;
      if (file.is_directory()) {
        waiting.insert(file.path());
      } else if (is_json_name(file.path())) {
        files.insert(file.path());
      }
    }
  }
  return files;
}

/// Line ends, spaces and the order of keys make no difference.
bool say_the_same(std::string_view record, std::string_view other) {
  return std::max(record.size(), other.size()) <= tuning::max_record_bytes &&
         nlohmann::json::parse(record, nullptr, false) == nlohmann::json::parse(other, nullptr, false);
}

/// False for one that cannot be read, which may be a later release's.
bool is_untried_record(std::string_view bytes) {
  try {
    return !tuning::check_record(bytes).tried;
  } catch (const Failure&) {
    return false;
  }
}

/// Any record says all that one without tuning time does.
bool adds_nothing(std::string_view record, std::string_view present) {
  return say_the_same(record, present) || is_untried_record(record);
}

void add_for_import(cache::Files& files, const std::string& name, std::string bytes) {
  if (add_file(files, name, std::move(bytes))) return;
  throw Failure(Fault::invalid_argument,
                "another of the given records is for {} too, and differs; give only one, or import them in turn", name);
}

void check_destination(const fs::path& cache, const std::string& name) {
  const fs::path parent = fs::weakly_canonical((cache / name).parent_path());
  if (*parent.lexically_relative(cache).begin() == "..") {
    throw Failure(Fault::io, "a link leads {} out of the cache {}, to {}; put a folder in the link's place", name,
                  cache.native(), parent.native());
  }
  if (fs::is_directory(cache / name)) {
    throw Failure(Fault::io, "{} is a folder, where a file belongs; move it away", (cache / name).native());
  }
}

/// A file that is written beside its place, and not yet in it.
struct Arrival {
  Arrival(const fs::path& path, std::string_view bytes, bool kernel, bool displaces)
      : path(path), bytes(bytes), file(path, bytes, /*durable=*/!kernel), kernel(kernel), displaces(displaces) {}
  fs::path path;
  std::string_view bytes;
  cache::StagedFile file;
  bool kernel;
  bool displaces;
};

void publish(const Arrival& arrival, Merged& merged) {
  if (arrival.kernel) {
    arrival.file.replace();
    ++merged.kernels;
    return;
  }
  // A tuner or another import may have written to a record's place since that was looked at.
  const fs::path aside = arrival.displaces ? cache::set_aside(arrival.path) : fs::path();
  if (!aside.empty()) merged.set_aside.push_back(aside);
  if (arrival.file.add()) {
    ++merged.records;
  } else if (adds_nothing(arrival.bytes, cache::read_file(arrival.path).value_or(""))) {
    ++merged.unchanged;
  } else {
    merged.kept.push_back(arrival.path);
  }
}

}  // namespace

fs::path writable_folder(const runtime::Settings& settings) {
  fs::path folder = cache::Store(settings.cache, settings.log).writable();
  if (folder.empty()) throw Failure(Fault::io, "there is no writable cache; name one with --cache or MOEJIT_CACHE_DIR");
  return folder;
}

std::vector<std::string> cache_file_names(const fs::path& folder) {
  std::vector<std::string> names;
  if (fs::exists(folder / cache::entries_folder)) {
    for (const fs::directory_entry& file : fs::directory_iterator(folder / cache::entries_folder)) {
      const std::string key = file.path().filename();
      if (cache::is_key(key)) names.push_back(cache::entry_name(key));
    }
  }
  if (fs::exists(folder / "records")) {
    for (const fs::path& file : json_files_under(folder / "records")) names.push_back(file.lexically_relative(folder));
  }
  std::ranges::sort(names);
  return names;
}

bool is_kernel_name(std::string_view name) {
  const std::string_view key = name.substr(name.find('/') + 1);
  return cache::is_key(key) && cache::entry_name(key).native() == name;
}

bool is_json_name(const fs::path& path) { return models::lower_case(path.extension()) == ".json"; }

std::string read_cache_file(const fs::path& path) {
  std::optional<std::string> bytes = cache::read_file(path);
  if (bytes) return std::move(*bytes);
  if (errno == EFBIG) throw Failure(Fault::io, "it has over {} bytes, the most in a cache", cache::max_file_bytes);
  throw Failure(Fault::io, "it cannot be read: {}", std::strerror(errno));
}

void check_cache_file(const std::string& name, std::string_view bytes) {
  if (is_kernel_name(name)) {
    const cache::EntryState state = cache::open_entry(fs::path(name).filename().native(), bytes).state;
    if (state != cache::EntryState::sound) throw Failure(Fault::invalid_argument, "{}", cache::describe(state));
  } else if (!name.starts_with("records/")) {
    throw Failure(Fault::invalid_argument, "it has neither a kernel's name nor a record's");
  } else if (const std::string place = tuning::check_record(bytes).file; place != name) {
    throw Failure(Fault::invalid_argument, "it holds the record that belongs at {}", place);
  }
}

bool add_file(cache::Files& files, const std::string& name, std::string bytes) {
  const auto earlier = files.find(name);
  if (earlier != files.end()) {
    if (is_kernel_name(name) || adds_nothing(bytes, earlier->second)) return true;
    if (!is_untried_record(earlier->second)) return false;
  }
  files[name] = std::move(bytes);
  return true;
}

void read_for_import(const fs::path& path, cache::Files& files) {
  const auto check_member = [](const std::string& name, std::string_view bytes) {
    try {
      check_cache_file(name, bytes);
    } catch (const Failure& failure) {
      throw Failure(failure.fault(), "its file {} is refused: {}; copy or export the bundle again",
                    cache::quoted_name(name), failure.what());
    }
  };
  const std::set<fs::path> sources = fs::is_directory(path) ? json_files_under(path) : std::set<fs::path>{path};
  for (const fs::path& source : sources) {
    try {
      if (is_json_name(source)) {
        const std::string bytes = read_cache_file(source);
        add_for_import(files, tuning::check_record(bytes).file, bytes);
      } else {
        for (auto& [name, bytes] : cache::read_bundle(source, check_member))
          add_for_import(files, name, std::move(bytes));
      }
    } catch (const std::runtime_error& error) {
      throw Failure(Fault::invalid_argument, "{}: {}. The cache is as it was", source.native(), error.what());
    }
  }
}

Merged merge_into_cache(const runtime::Settings& settings, const cache::Files& files, bool replace_records) {
  cache::Keys keys;
  std::uint64_t size = 0;
  for (const auto& [name, bytes] : files) {
    if (!is_kernel_name(name)) continue;
    keys.insert(fs::path(name).filename());
    size += cache::counted_size(bytes.size());
  }
  settings.check_cache_holds(size);
  const fs::path folder = fs::weakly_canonical(fs::absolute(writable_folder(settings)) / ".");
  for (const auto& [name, bytes] : files) check_destination(folder, name);

  Merged merged;
  std::list<Arrival> arrivals;
  for (const auto& [name, bytes] : files) {
    const bool kernel = is_kernel_name(name);
    const bool occupied = fs::exists(fs::symlink_status(folder / name));
    const std::optional<std::string> present = cache::read_file(folder / name);
    const auto outranks_present = [&] {
      return (replace_records && !is_untried_record(bytes)) || (present && is_untried_record(*present));
    };
    if (present && (kernel ? *present == bytes : adds_nothing(bytes, *present))) {
      ++merged.unchanged;
    } else if (kernel || !occupied || outranks_present()) {
      arrivals.emplace_back(folder / name, bytes, kernel, occupied);
    } else {
      merged.kept.push_back(folder / name);
    }
  }
  // Kernels sort before records, so a server never finds a record whose kernels are yet to come.
  for (const Arrival& arrival : arrivals) publish(arrival, merged);
  arrivals.clear();
  if (merged.kernels > 0) cache::prune(folder, settings.cache.limit, keys);
  return merged;
}

void require_in_cache(const runtime::Settings& settings, const cache::Files& files) {
  const cache::Store store(settings.cache, settings.log);
  for (const auto& [name, bytes] : files) {
    if (is_kernel_name(name) || is_untried_record(bytes)) continue;
    if (!store.find_file(name, std::bind_front(say_the_same, std::string_view(bytes)))) {
      throw Failure(Fault::io, "the cache lacks the given record {}, or has another; build it with compiling turned on",
                    name);
    }
  }
}

void warn_of_conflicts(const Merged& merged) {
  for (const std::string& file : merged.kept)
    warn("the cache's own record {} differs from the given one, and stays", file);
  for (const std::string& file : merged.set_aside) warn("a record of the cache's was replaced, and is now {}", file);
}

}  // namespace moejit::cli
