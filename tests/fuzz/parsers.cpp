#include "tests/fuzz/parsers.hpp"

#include <sys/mman.h>
#include <unistd.h>
#include <zlib.h>

#include <nlohmann/json.hpp>

#include "cache/bundle.hpp"
#include "cache/entry.hpp"
#include "cache/size.hpp"
#include "cli/bench_suite.hpp"
#include "codegen/choice.hpp"
#include "codegen/source.hpp"
#include "codegen/spec.hpp"
#include "runtime/stored_kernel.hpp"
#include "tests/cli/records.hpp"
#include "tuning/record_file.hpp"

namespace moejit::fuzz {
namespace {

const std::string key(32, 'a');
const std::string entry = cache::seal_entry(key, "13000 sm_90a moejit_sum\n\177ELF");
const cache::Files bundled{{cache::entry_name(key), entry}, {"records/1.json", record_text(tuned_config)}};

void promise(bool kept, const char* what) {
  if (!kept) throw std::logic_error(what);
}

/// A path to these bytes, until the next call.
std::string as_file(std::string_view bytes) {
  static const int file = memfd_create("input", 0);
  promise(ftruncate(file, 0) == 0 && pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes), "a file");
  return fmt::format("/proc/self/fd/{}", file);
}

/// Mutations of gzip's bytes seldom reach the archive, so the bare one is a seed too.
std::string unzipped(std::string_view bytes) {
  std::string tar(1 << 16, '\0');
  gzFile file = gzopen(as_file(bytes).c_str(), "rb");
  tar.resize(gzread(file, tar.data(), tar.size()));
  gzclose(file);
  return tar;
}

bool accepts_entry(std::string_view bytes) {
  const cache::OpenedEntry opened = cache::open_entry(key, bytes);
  // A checksum keeps out accidents only, so the payload's reader gets any bytes.
  promise(bytes.ends_with(runtime::stored_kernel(bytes).cubin), "a cubin is the end of its payload");
  promise(opened.state != cache::EntryState::sound || cache::seal_entry(key, opened.payload) == bytes,
          "only what was sealed opens");
  return opened.state == cache::EntryState::sound;
}

bool accepts_bundle(std::string_view bytes) {
  try {
    promise(cache::read_bundle(as_file(bytes), [](const std::string&, std::string_view) {}) == bundled,
            "a bundle gives what was packed, or nothing");
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

bool accepts_record(std::string_view bytes) {
  try {
    const tuning::RecordSubject subject = tuning::check_record(bytes);
    promise(subject.file.lexically_normal() == subject.file && *subject.file.begin() == "records",
            "a record belongs under records/");
    if (!subject.spec) return true;
    codegen::check_buildable(*subject.spec, subject.tokens);
    return tuning::record_from(tuning::Json::parse(bytes), *subject.spec, subject.target).tokens == subject.tokens;
  } catch (const Failure&) {
    return false;
  }
}

bool accepts_config(std::string_view text) {
  const std::optional<codegen::Config> config = codegen::parse_config(text);
  if (!config) return false;
  promise(to_string(*config) == text, "a config has one spelling");
  for (const WeightFormat weights : {WeightFormat::native, WeightFormat::fp8_block, WeightFormat::int4}) {
    const Spec spec{.experts = 8, .top_k = 2, .hidden = 256, .intermediate = 128, .weights = weights};
    if (!codegen::why_illegal(spec, {}, *config, 1)) {
      promise(!codegen::generate(spec, {}, *config, 1).kernels.empty(), "a legal config has kernels");
    }
  }
  return true;
}

bool accepts_suite(std::string_view bytes) {
  std::vector<cli::SuiteRow> rows;
  try {
    rows = cli::read_suite(as_file(bytes));
  } catch (const Failure&) {
    return false;
  }
  for (const cli::SuiteRow& row : rows) codegen::check_spec(row.spec);
  return true;
}

bool accepts_size(std::string_view text) { return cache::parse_size(text).has_value(); }

std::vector<std::string> config_seeds() {
  std::vector<std::string> seeds{std::string(tuned_config)};
  for (const int tokens : {1, 16384}) {
    const Spec spec{.experts = 8, .top_k = 2, .hidden = 256, .intermediate = 128};
    seeds.push_back(to_string(codegen::default_config(spec, {}, tokens)));
  }
  return seeds;
}

std::vector<std::string> record_seeds() {
  std::string with_lower = record_text(tuned_config, 64);
  with_lower.insert(1, fmt::format(R"("lower": {{"tokens": 48, "config": "{}"}},)", tuned_config));
  return {record_text(tuned_config), record_text(tuned_config, 2, 0), with_lower};
}

}  // namespace

const std::vector<Parser>& parsers() {
  static const std::vector<Parser> all{
      {"entry", accepts_entry, {entry}},
      {"bundle", accepts_bundle, {cache::pack_bundle(bundled), unzipped(cache::pack_bundle(bundled))}},
      {"record", accepts_record, record_seeds()},
      {"config", accepts_config, config_seeds()},
      {"suite",
       accepts_suite,
       {"layer,experts,top_k,hidden,intermediate,weights,tokens,distinct_experts,best_peer_us\r\n"
        "\"a, \"\"b\"\"\",8,2,128,64,bf16,4,6.5,21.7\r\n\r\nc,256.0,8,2048,512,fp8_block,16384,,\r\n"}},
      {"size", accepts_size, {"1.5 GiB", "none"}}};
  return all;
}

}  // namespace moejit::fuzz
