#include <nlohmann/json.hpp>

#include "cache/entry.hpp"
#include "cache/file.hpp"
#include "cli/cache_files.hpp"
#include "cli/commands.hpp"
#include "runtime/compiler.hpp"
#include "runtime/driver.hpp"
#include "runtime/spec_text.hpp"
#include "runtime/stored_kernel.hpp"
#include "tuning/record_file.hpp"

namespace moejit::cli {
namespace {

namespace fs = std::filesystem;

struct CacheFault {
  fs::path file;
  std::string reason;
};

using VisitSound = std::function<void(const fs::path& folder, const std::string& name, const std::string& bytes)>;

/// Every layer's sound files, in the order in which a plan searches. Returns the others.
std::vector<CacheFault> walk_cache(const std::vector<fs::path>& folders, const VisitSound& visit) {
  std::vector<CacheFault> faults;
  for (const fs::path& folder : folders) {
    for (const std::string& name : cache_file_names(folder)) {
      try {
        const std::string bytes = read_cache_file(folder / name);
        check_cache_file(name, bytes);
        visit(folder, name, bytes);
      } catch (const Failure& failure) {
        // Another process may have pruned it just now.
        if (fs::exists(fs::symlink_status(folder / name))) faults.push_back({folder / name, failure.what()});
      }
    }
  }
  return faults;
}

/// A mistyped folder must not pass for a sound, empty cache.
void require_folder(const fs::path& folder) {
  if (!fs::is_directory(folder)) throw Failure(Fault::io, "the cache {} is not a folder that exists", folder.native());
}

std::vector<fs::path> layers_to_read(const CacheOptions& options) {
  const runtime::Settings settings = settings_of({.cache = options.cache});
  std::vector<fs::path> folders = cache::Store(settings.cache, settings.log).folders();
  // Beside read-only layers, the environment's writable one may be yet to be made.
  if (options.cache.empty() && !settings.cache.read_only.empty() && !fs::exists(settings.cache.writable)) {
    std::erase(folders, settings.cache.writable);
  }
  for (const fs::path& folder : folders) require_folder(folder);
  return folders;
}

/// A mistyped name must not cost the user a file. Import would take a .json file for a record.
void check_bundle_name(const std::string& file) {
  if (file.empty() || file == "-" || is_json_name(file)) {
    throw Failure(Fault::invalid_argument, "the bundle's name is '{}'; name a file such as kernels.tar.gz", file);
  }
  if (fs::exists(file) && !(fs::is_regular_file(file) && (fs::is_empty(file) || cache::starts_as_bundle(file)))) {
    throw Failure(Fault::invalid_argument, "{} exists and is not a bundle; name another file, or remove it first",
                  file);
  }
}

/// Of the layers' records for one range, a bundle has room for one. It gets the one that a plan would use.
void add_for_export(cache::Files& files, const fs::path& folder, const std::string& name, const std::string& bytes) {
  if (add_file(files, name, bytes)) return;
  const std::string file = folder / name;
  if (tuning::is_usable_record(bytes) && !tuning::is_usable_record(files[name])) {
    files[name] = bytes;
    warn("{} is exported in place of an earlier layer's record, whose config this release lacks", file);
  } else {
    warn("{} is not exported, since an earlier layer has another record for its range", file);
  }
}

Json faults_as_json(const std::vector<CacheFault>& faults) {
  Json list = Json::array();
  for (const auto& [file, reason] : faults) list.push_back({{"file", file.native()}, {"reason", reason}});
  return list;
}

Json kernel_as_json(const fs::path& file, std::string_view bytes) {
  const std::string key = file.filename();
  const runtime::StoredKernel kernel = runtime::stored_kernel(cache::open_entry(key, bytes).payload);
  return {{"file", file.native()},
          {"name", kernel.name},
          {"arch", kernel.arch},
          {"nvrtc", runtime::version_text(kernel.compiler_version)},
          {"bytes", bytes.size()}};
}

Json record_as_json(const fs::path& file, std::string_view bytes) {
  const tuning::RecordSubject record = tuning::check_record(bytes);
  return {{"file", file.native()},        {"spec", record.spec ? Json(runtime::flags_of(*record.spec)) : Json()},
          {"arch", record.target.arch()}, {"hardware", file.parent_path().filename().native()},
          {"tokens", record.tokens},      {"tried", record.tried}};
}

/// One line for each kernel name and each layer, since a cache has thousands of files.
void print_layer_summary(const Json& layer) {
  const auto text = [](const Json& item, const char* key) { return item[key].get<std::string>(); };
  std::map<std::string, std::pair<int, std::uint64_t>> kernels;
  for (const Json& kernel : layer["kernels"]) {
    auto& [count, bytes] = kernels[fmt::format("{:<8} NVRTC {}  {:<28}", text(kernel, "arch"), text(kernel, "nvrtc"),
                                               text(kernel, "name"))];
    ++count;
    bytes += kernel["bytes"].get<std::uint64_t>();
  }
  std::map<std::string, int> records;
  for (const Json& record : layer["records"]) {
    ++records[fmt::format("{:<8} {}  {}", text(record, "arch"), text(record, "hardware"),
                          record["spec"].is_null() ? "a later release's layer" : text(record, "spec"))];
  }
  fmt::print("{}: {} kernels, {} records, {}\n", text(layer, "folder"), layer["kernels"].size(),
             layer["records"].size(), cache::size_text(layer["bytes"]));
  for (const auto& [kind, total] : kernels) {
    fmt::print("  {:>5} kernels  {} {:>10}\n", total.first, kind, cache::size_text(total.second));
  }
  for (const auto& [subject, count] : records) fmt::print("  {:>5} records  {}\n", count, subject);
}

}  // namespace

int list_cache(const CacheOptions& options) {
  Json layers = Json::array();
  std::size_t faults = 0;
  for (const fs::path& folder : layers_to_read(options)) {
    Json kernels = Json::array();
    Json records = Json::array();
    std::uint64_t size = 0;
    const auto list_file = [&](const fs::path&, const std::string& name, const std::string& bytes) {
      if (is_kernel_name(name)) {
        kernels.push_back(kernel_as_json(folder / name, bytes));
      } else {
        records.push_back(record_as_json(folder / name, bytes));
      }
      size += bytes.size();
    };
    faults += walk_cache({folder}, list_file).size();
    layers.push_back({{"folder", folder.native()}, {"bytes", size}, {"kernels", kernels}, {"records", records}});
  }
  if (options.json) {
    print_json({{"layers", layers}, {"faults", faults}});
    return 0;
  }
  for (const Json& layer : layers) print_layer_summary(layer);
  if (layers.empty()) fmt::print("There is no cache yet.\n");
  if (faults > 0) fmt::print("{} files cannot be used; `moejit cache verify` names them.\n", faults);
  return 0;
}

int verify_cache(const CacheOptions& options) {
  int kernels = 0;
  int records = 0;
  const std::vector<CacheFault> faults =
      walk_cache(layers_to_read(options), [&](const fs::path&, const std::string& name, const std::string&) {
        ++(is_kernel_name(name) ? kernels : records);
      });
  if (kernels + records == 0 && faults.empty()) {
    throw Failure(Fault::io,
                  "there are no kernels and no records to verify; name a cache with --cache or MOEJIT_CACHE_PATH");
  }
  if (options.json) {
    print_json({{"kernels", kernels}, {"records", records}, {"faults", faults_as_json(faults)}});
  } else {
    for (const auto& [file, reason] : faults) fmt::print("{}: {}\n", file.native(), reason);
    fmt::print("{} kernels and {} records are sound, and {} files are not.\n", kernels, records, faults.size());
    if (!faults.empty()) fmt::print("`moejit cache prune` removes damaged kernels. Mend or delete any other file.\n");
  }
  return faults.empty() ? 0 : 1;
}

int prune_cache(const CacheOptions& options) {
  const runtime::Settings settings = settings_of({.cache = options.cache});
  const std::uint64_t limit = options.limit ? runtime::parse_limit("--limit", *options.limit) : settings.cache.limit;
  const fs::path folder = writable_folder(settings);
  require_folder(folder);
  int damaged = 0;
  for (const std::string& name : cache_file_names(folder)) {
    const auto bytes = is_kernel_name(name) ? cache::read_file(folder / name) : std::nullopt;
    if (bytes && cache::open_entry(fs::path(name).filename().native(), *bytes).state == cache::EntryState::damaged) {
      damaged += fs::remove(folder / name) ? 1 : 0;
    }
  }
  const cache::Pruned pruned = cache::prune(folder, limit);
  if (pruned.left > limit) {
    throw Failure(Fault::io,
                  "{} still holds {}, over the limit of {}; its files cannot be removed, or are being written",
                  folder.native(), cache::size_text(pruned.left), cache::size_text(limit));
  }
  if (options.json) {
    print_json({{"cache", folder.native()},
                {"removed", pruned.removed},
                {"damaged", damaged},
                {"freed_bytes", pruned.freed},
                {"bytes", pruned.left}});
  } else {
    fmt::print("Removed {} old files ({}) and {} damaged kernels from {}. Its kernels take {}; the limit is {}.\n",
               pruned.removed, cache::size_text(pruned.freed), damaged, folder.native(), cache::size_text(pruned.left),
               cache::size_text(limit));
  }
  return 0;
}

int export_cache(const CacheOptions& options) {
  check_bundle_name(options.file);
  cache::Files files;
  const std::vector<CacheFault> faults =
      walk_cache(layers_to_read(options), std::bind_front(add_for_export, std::ref(files)));
  if (!faults.empty()) {
    throw Failure(Fault::io, "{}: {}. Nothing is exported; `moejit cache verify` names all {} such files",
                  faults[0].file.native(), faults[0].reason, faults.size());
  }
  if (files.empty())
    throw Failure(Fault::io, "the cache is empty; fill it with `moejit build`, or name another with --cache");
  const std::string bundle = cache::pack_bundle(files);
  cache::StagedFile(fs::weakly_canonical(options.file), bundle, /*durable=*/true).replace();
  const auto kernels = std::ranges::count_if(files, is_kernel_name, &cache::Files::value_type::first);
  const auto records = std::ssize(files) - kernels;
  if (options.json) {
    print_json({{"bundle", options.file}, {"kernels", kernels}, {"records", records}, {"bytes", bundle.size()}});
  } else {
    fmt::print("{}: {} kernels and {} records in {}\n", options.file, kernels, records,
               cache::size_text(bundle.size()));
  }
  return 0;
}

int import_cache(const CacheOptions& options) {
  const runtime::Settings settings = settings_of({.cache = options.cache});
  cache::Files files;
  read_for_import(options.file, files);
  constexpr std::string_view from_folders =
      "a folder gives only its records, and kernels come in a bundle that `moejit cache export` writes";
  if (files.empty()) throw Failure(Fault::invalid_argument, "{} has nothing to import: {}", options.file, from_folders);
  if (fs::is_directory(fs::path(options.file) / cache::entries_folder)) {
    warn("the kernels in {} are left out: {}", options.file, from_folders);
  }
  const Merged merged = merge_into_cache(settings, files, options.replace_records);
  warn_of_conflicts(merged);
  const std::string folder = settings.cache.writable;
  if (options.json) {
    print_json({{"cache", folder},
                {"kernels", merged.kernels},
                {"records", merged.records},
                {"unchanged", merged.unchanged},
                {"kept", merged.kept},
                {"set_aside", merged.set_aside}});
    return 0;
  }
  fmt::print("Imported {} kernels and {} records into {}; {} files were there already.\n", merged.kernels,
             merged.records, folder, merged.unchanged);
  if (!merged.kept.empty() && !options.replace_records) {
    fmt::print("{} of the cache's own records stay; --replace-records sets them aside.\n", merged.kept.size());
  }
  return 0;
}

}  // namespace moejit::cli
