#include <gmock/gmock.h>

#include <fstream>
#include <sstream>
#include <thread>

#include "codegen/choice.hpp"
#include "runtime/plan.hpp"
#include "tests/scratch_folder.hpp"
#include "tuning/choose.hpp"
#include "tuning/contest.hpp"
#include "tuning/probe.hpp"

namespace moejit::tuning {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr Spec spec{.experts = 64, .top_k = 4, .hidden = 1024, .intermediate = 512};
constexpr int max_tokens = 256;

runtime::Device h100() {
  runtime::Device device;
  device.name = "NVIDIA H100 80GB HBM3";
  device.multiprocessors = 132;
  device.l2_bytes = 50 << 20;
  device.bus_bits = 5120;
  return device;
}

struct RecordTest : testing::Test {
  ScratchFolder folder;
  std::vector<std::string> warnings;
  runtime::Compiler compiler{{.cache = {.writable = folder.path()},
                              .nvrtc = folder.path() / "no-compiler",
                              .log = [this](LogLevel, std::string_view message) { warnings.emplace_back(message); }},
                             codegen::Target{}};
  Records records{compiler, spec};
  std::string hardware = hardware_key(h100());
  std::vector<int> ends = codegen::token_ranges(max_tokens);
  Record record{ends.back(), codegen::candidate_configs(spec, {}, ends.back()).at(1), 12.5, 10.25, 7};
  std::filesystem::path file = folder.path() / records.file(hardware, record.tokens);

  [[nodiscard]] std::string read() const { return (std::ostringstream() << std::ifstream(file).rdbuf()).str(); }
  void write(const std::string& text) const { std::ofstream(file) << text; }
  void store_with(const std::string& from, const std::string& to) const {
    std::filesystem::remove(file);
    ASSERT_TRUE(records.store(hardware, record));
    std::string text = read();
    write(text.replace(text.find(from), from.size(), to));
  }
};

TEST_F(RecordTest, IsFoundByWhatTheHardwareIsAndNotByItsName) {
  ASSERT_TRUE(records.store(hardware, record));
  runtime::Device device = h100();
  device.name += " (rev 2)";
  EXPECT_EQ(choose_configs(device, compiler, spec, max_tokens, Search::never, 1).records.back(), record);
  device.multiprocessors = 114;
  EXPECT_EQ(choose_configs(device, compiler, spec, max_tokens, Search::never, 1).configs,
            runtime::default_configs(spec, {}, max_tokens));
}

TEST_F(RecordTest, BelongsToOneSpecAndOneTarget) {
  ASSERT_TRUE(records.store(hardware, record));
  Spec other = spec;
  other.routed_scale = 2.5F;
  EXPECT_FALSE(Records(compiler, other).find(hardware, record.tokens));
  const runtime::Compiler portable(compiler.settings(), {.portable = true});
  EXPECT_FALSE(Records(portable, spec).find(hardware, record.tokens));
}

// Users keep these files, so neither their place nor their fields may change within a format.
TEST_F(RecordTest, ReadsFormatOneAsAnEditorMightSaveIt) {
  EXPECT_EQ(records.file(hardware, 256), "records/64x1024x512-d539d6f78009f557/sm_90a/132sm-51200kb-5120bit/256.json");
  std::filesystem::create_directories(file.parent_path());
  write(fmt::format(
      "\xEF\xBB\xBF{{\r\n"
      R"("config": "{}", "format": 1, "hardware": "132sm-51200kb-5120bit", "target": "sm_90a", "tokens": {},)"
      R"("spec": {{"experts": "64", "hidden": "1024", "intermediate": "512", "top_k": "4"}}, "note": "ours"}})",
      to_string(record.config), record.tokens));
  EXPECT_EQ(records.find(hardware, record.tokens), (Record{.tokens = record.tokens, .config = record.config}));
}

TEST_F(RecordTest, ADamagedOneIsPassedOverAndReplaced) {
  ASSERT_TRUE(records.store(hardware, record));
  const std::string good = read();
  std::vector<std::string> damaged = {"[]", "7", R"({"format": "1"})", std::string(1 << 20, '['),
                                      std::string(8000, '[') + std::string(8000, ']')};
  for (std::size_t size = 0; size + 1 < good.size(); size += 7) damaged.push_back(good.substr(0, size));
  for (const std::string& text : damaged) {
    write(text);
    ASSERT_FALSE(records.find(hardware, record.tokens)) << text;
  }
  EXPECT_EQ(warnings.size(), damaged.size());
  EXPECT_TRUE(records.store(hardware, record));
  EXPECT_EQ(read(), good);
}

TEST_F(RecordTest, AnUnknownOrIllegalConfigOrAnotherRangesIsPassedOver) {
  codegen::Config illegal = record.config;
  illegal.up.stages = 99;
  for (const std::string& config : {std::string("retired-family"), to_string(illegal)}) {
    store_with(to_string(record.config), config);
    EXPECT_FALSE(records.find(hardware, record.tokens)) << config;
  }
  store_with("\"tokens\": ", "\"tokens\": 1");
  EXPECT_FALSE(records.find(hardware, record.tokens));
}

TEST_F(RecordTest, ANewerFormatIsPassedOverAndNeverOverwritten) {
  store_with("\"format\": 1", "\"format\": 2");
  const std::string newer = read();
  EXPECT_FALSE(records.find(hardware, record.tokens));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("newer")));
  EXPECT_FALSE(records.store(hardware, record));
  EXPECT_EQ(read(), newer);
}

TEST_F(RecordTest, ConcurrentWritersLoseNothingAndThenNothingIsSearched) {
  std::vector<Record> written;
  for (const int end : ends) written.push_back({end, codegen::default_config(spec, {}, end), 2, 1, end});
  {
    std::vector<std::jthread> writers;
    for (int copy = 0; copy < 4; ++copy) {
      for (const Record& one : written) writers.emplace_back([&] { EXPECT_TRUE(records.store(hardware, one)); });
    }
  }
  const Choices choices = choose_configs(h100(), compiler, spec, max_tokens, Search::if_unrecorded, 1);
  EXPECT_EQ(choices.records, written);
  EXPECT_EQ(choices.searched, 0);
  EXPECT_THAT(warnings, ElementsAre());
}

TEST_F(RecordTest, ASearchThatCannotRunKeepsTheDefaultsAndRecordsNothing) {
  const Choices choices = choose_configs(h100(), compiler, spec, max_tokens, Search::if_unrecorded, 1);
  EXPECT_EQ(choices.configs, runtime::default_configs(spec, {}, max_tokens));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("not tuning")));
  EXPECT_THAT(records.hardware_keys(), ElementsAre());
  EXPECT_THROW((void)choose_configs(h100(), compiler, spec, max_tokens, Search::always, 1), Failure);
  EXPECT_THROW((void)choose_configs(h100(), compiler, spec, max_tokens, Search::if_unrecorded, NAN), Failure);
}

TEST_F(RecordTest, OneThatGotNoTimeFollowsTheCurrentDefault) {
  record.candidates_tried = 0;
  store_with(to_string(record.config), "retired-family");
  const Choices choices = choose_configs(h100(), compiler, spec, max_tokens, Search::never, 1);
  EXPECT_EQ(choices.configs, runtime::default_configs(spec, {}, max_tokens));
  EXPECT_TRUE(records.find(hardware, record.tokens));
  EXPECT_THAT(warnings, ElementsAre());
}

TEST_F(RecordTest, ARangeThatGetsNoTimeKeepsItsRecord) {
  // No batched call has fewer rows than experts, so these ranges are never timed.
  Spec batched = spec;
  batched.top_k = 1;
  batched.layout = Layout::batched;
  const Records kept(compiler, batched);
  const Record earlier{32, codegen::candidate_configs(batched, {}, 32).back(), 2, 1, 7};
  ASSERT_TRUE(kept.store(hardware, earlier));
  EXPECT_EQ(choose_configs(h100(), compiler, batched, 32, Search::always, 1).records.back(), earlier);
  EXPECT_EQ(kept.find(hardware, 32), earlier);
}

TEST_F(RecordTest, NoneIsMadeWhenEveryCandidateFails) {
  EXPECT_THAT([&] { return record_of(8, record.config, {.tried = 2}, "config a: row 3 is wrong"); },
              testing::ThrowsMessage<Failure>(HasSubstr("config a: row 3 is wrong")));
  EXPECT_EQ(record_of(8, record.config, {.tried = 2}, "").candidates_tried, 0);
  EXPECT_EQ(record_of(8, record.config, {.rank = 1, .best_us = 5, .tried = 2}, "the default is wrong").tuned_us, 5);
}

TEST_F(RecordTest, ABuildWithoutAGpuSeesTheRecordsOfReadOnlyLayers) {
  ASSERT_TRUE(records.store(hardware, record));
  const runtime::Compiler builder({.cache = {.read_only = {folder.path()}}}, {});
  const auto defaults = runtime::default_configs(spec, {}, max_tokens);
  auto tuned = defaults;
  tuned.back() = record.config;
  EXPECT_THAT(known_configs(builder, spec, max_tokens), ElementsAre(defaults, tuned));
}

TEST(ProbeKernels, CompileForTheOldestAndTheMainTarget) {
  runtime::Settings settings = runtime::settings_from_environment();
  settings.cache = {};
  settings.no_compile = false;
  for (const int sm : {80, 90}) {
    const auto cubin = runtime::Compiler(settings, {.sm = sm}).cubins(std::array{probe_source()}).front();
    for (const char* name :
         {"fill_normal", "fill_bytes", "fill_scales", "fill_packed", "count_not_finite", "read_pieces"}) {
      EXPECT_NE(cubin->bytes.find(name), std::string::npos) << name;
    }
  }
}

}  // namespace
}  // namespace moejit::tuning
