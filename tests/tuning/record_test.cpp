#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <sstream>
#include <thread>

#include "codegen/choice.hpp"
#include "models/model.hpp"
#include "tests/cache/disk.hpp"
#include "tuning/built_in.hpp"
#include "tuning/choose.hpp"
#include "tuning/probe.hpp"
#include "tuning/record_file.hpp"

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

  [[nodiscard]] Choices choose_unsearched(const runtime::Device& device) const {
    runtime::Settings settings = compiler.settings();
    settings.tune = false;
    runtime::Compiler untuning(settings, {});
    return choose_configs(device, untuning, spec, max_tokens);
  }
  [[nodiscard]] std::string read() const { return contents_of(file); }
  void write(const std::string& text) const { overwrite(file, text); }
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
  EXPECT_EQ(choose_unsearched(device).records.back(), record);
  device.multiprocessors = 114;
  EXPECT_EQ(choose_unsearched(device).configs, runtime::default_configs(spec, {}, max_tokens));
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
  EXPECT_EQ(records.find(hardware, record.tokens),
            (Record{.tokens = record.tokens, .config = record.config, .candidates_tried = 1}));
}

TEST_F(RecordTest, ADamagedOneGetsAReasonAndStaysUntilItIsTunedAgain) {
  ASSERT_TRUE(records.store(hardware, record));
  const std::string good = read();
  const auto with = [&](const std::string& from, const std::string& to) {
    return std::string(good).replace(good.find(from), from.size(), to);
  };
  std::vector<std::pair<std::string, std::string>> damaged = {
      {"[]", "'format' is missing"},
      {R"({"format": "1"})", "'format' is missing or of the wrong type"},
      {good + std::string(max_record_bytes, ' '), "a record has at most 16384"},
      {std::string(8000, '[') + std::string(8000, ']'), "nests too deeply"},
      {with("  \"config\"", "<<<<<<< HEAD\n  \"config\""), "merge conflict"},
      {with("\"spec\"", "spec"), "goes wrong on line 3"},
      {with(hardware, "../other"), "'hardware' is not a plain word"},
      {with("\"tokens\": 256", "\"tokens\": 255"), "not a power of two"},
      {with("12.5", "1e999"), "too large"},
      {with("\"top_k\": \"4\"", "\"top_k\": \"2\""), "another layer"}};
  for (std::size_t size = 0; size + 1 < good.size(); size += 7) damaged.emplace_back(good.substr(0, size), "cut short");
  for (const auto& [text, reason] : damaged) {
    write(text);
    warnings.clear();
    ASSERT_FALSE(records.find(hardware, record.tokens)) << text;
    EXPECT_THAT(warnings, ElementsAre(HasSubstr(reason)));
    records.offer(hardware, record);
    EXPECT_EQ(read(), text);
  }
  EXPECT_TRUE(records.store(hardware, record));
  EXPECT_EQ(read(), good);
}

TEST_F(RecordTest, SaysWhereItBelongsEvenWithAFieldOfALaterRelease) {
  ASSERT_TRUE(records.store(hardware, record));
  const RecordSubject subject = check_record(read());
  EXPECT_EQ(subject.file, records.file(hardware, record.tokens));
  EXPECT_EQ(subject.spec, spec);
  store_with("\"experts\"", "\"later\": \"on\", \"experts\"");
  EXPECT_FALSE(check_record(read()).spec);
  EXPECT_NE(check_record(read()).file, subject.file);
}

TEST_F(RecordTest, AHandoverInsideARangeReachesThePlan) {
  record.lower = {160, codegen::default_config(spec, {}, 256)};
  ASSERT_TRUE(records.store(hardware, record));
  const Choices choices = choose_unsearched(h100());
  EXPECT_EQ(choices.records.back(), record);
  const auto programs = runtime::generate_ranges(spec, {}, max_tokens, choices.configs);
  for (int tokens = 129; tokens <= 256; ++tokens) {
    ASSERT_EQ(programs.at(runtime::range_of(choices.configs, tokens)).config,
              tokens <= 160 ? record.lower->config : record.config);
  }
}

TEST_F(RecordTest, RanksThatOfferTogetherAllTakeTheSameOne) {
  std::vector<Record> taken(8, record);
  {
    std::vector<std::jthread> ranks;
    for (int rank = 0; rank < 8; ++rank) {
      taken[rank].candidates_tried += rank;
      ranks.emplace_back([&, rank] { taken[rank] = records.offer(hardware, taken[rank]); });
    }
  }
  EXPECT_THAT(taken, testing::Each(records.find(hardware, record.tokens)));
}

TEST_F(RecordTest, ATableServesEveryRangeOfEveryEquallyFastLayer) {
  const RecordTable table(fmt::format(
      R"({{"spec":{{"experts":"64","top_k":"4","hidden":"1024","intermediate":"512"}},"target":"sm_90a","hardware":"{}",)"
      R"("max_tokens":256,"ranges":[{{"tokens":4,"config":"retired"}},{{"tokens":256,"config":"{}"}}]}})",
      hardware, to_string(record.config)));
  Spec scaled = spec;
  scaled.routed_scale = 2.5F;
  for (const int tokens : {2, 4}) EXPECT_EQ(table.find(scaled, {}, hardware, tokens), default_record(spec, {}, tokens));
  for (const int tokens : {256, 512}) EXPECT_EQ(table.find(scaled, {}, hardware, tokens).value().config, record.config);
  EXPECT_FALSE(table.find(spec, {}, "114sm-51200kb-5120bit", 2));
  EXPECT_FALSE(table.find(spec, {.portable = true}, hardware, 2));
  scaled.top_k = 2;
  EXPECT_FALSE(table.find(scaled, {}, hardware, 2));
}

TEST_F(RecordTest, APresetIsNotSearchedAndIsBuiltAsRecordedUntilItsUserTunesIt) {
  for (const char* name : {"qwen3.5-35b", "mixtral-8x7b", "deepseek-v3", "gpt-oss-120b", "llama4-maverick"}) {
    SCOPED_TRACE(name);
    const Spec preset = models::find_model(name).layers.front().spec;
    const Choices choices = choose_configs(h100(), compiler, preset, 16384);
    ASSERT_THAT(warnings, ElementsAre());
    EXPECT_THAT(known_configs(compiler, preset, 16384), testing::Contains(choices.configs));
    const Record own{256, codegen::candidate_configs(preset, {}, 256).back(), 2, 1, 7};
    ASSERT_TRUE(Records(compiler, preset).store(hardware, own));
    EXPECT_EQ(Records(compiler, preset).find(hardware, 256), own);
    std::filesystem::remove_all(folder.path() / "records");
  }
}

// A change to what is legal would otherwise turn a built-in record into the default with no word.
TEST_F(RecordTest, EveryBuiltInRangeIsServedAndIsBuiltWithoutAGpu) {
  std::istringstream lines{std::string(built_in_text())};
  for (std::string line; std::getline(lines, line);) {
    const Json layer = Json::parse(line);
    SCOPED_TRACE(layer["layer"].dump() + layer["hardware"].dump());
    const Spec preset = spec_from(layer["spec"]).value();
    const auto served = configs_of(Records(compiler, preset).serving(layer["hardware"], layer["max_tokens"]));
    for (const Json& range : layer["ranges"]) {
      EXPECT_EQ(to_string(served.at(runtime::range_of(served, range["tokens"])).config),
                range["config"].get<std::string>());
    }
    EXPECT_THAT(known_configs(compiler, preset, layer["max_tokens"]), testing::Contains(served));
  }
}

TEST_F(RecordTest, AnUnknownOrIllegalConfigOrAnotherRangesIsPassedOver) {
  codegen::Config illegal = record.config;
  illegal.up.stages = 99;
  for (const std::string& config : {std::string("retired-family"), to_string(illegal)}) {
    store_with(to_string(record.config), config);
    EXPECT_FALSE(records.find(hardware, record.tokens)) << config;
    records.offer(hardware, record);
    EXPECT_EQ(records.find(hardware, record.tokens), record);
  }
  store_with("\"tokens\": ", "\"tokens\": 1");
  EXPECT_FALSE(records.find(hardware, record.tokens));
}

TEST_F(RecordTest, OneThatASearchCouldNotTryIsSetAsideAndNotLost) {
  for (const char* config : {"a later release's family", "half\" a merge"}) {
    std::filesystem::remove_all(file.parent_path());
    store_with(to_string(record.config), config);
    const std::string theirs = read();
    const bool is_first_use = records.place(hardware, record.tokens) == Records::Place::retired_config;
    ASSERT_TRUE(is_first_use ? records.offer(hardware, record) == record : records.store(hardware, record));
    ASSERT_THAT(warnings, testing::Contains(HasSubstr(".replaced")));
    EXPECT_EQ(contents_of(warnings.back().substr(warnings.back().find(file.native()))), theirs);
    EXPECT_EQ(records.find(hardware, record.tokens), record);
  }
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
  const Choices choices = choose_configs(h100(), compiler, spec, max_tokens);
  EXPECT_EQ(choices.records, written);
  EXPECT_EQ(choices.searched, 0);
  EXPECT_THAT(warnings, ElementsAre());
}

TEST_F(RecordTest, ASearchThatCannotRunKeepsTheDefaultsAndRecordsNothing) {
  const Choices choices = choose_configs(h100(), compiler, spec, max_tokens);
  EXPECT_EQ(choices.configs, runtime::default_configs(spec, {}, max_tokens));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("not tuning")));
  EXPECT_THAT(records.hardware_keys(), ElementsAre());
  runtime::Compiler without_budget({.tune_seconds = NAN}, {});
  EXPECT_THROW((void)choose_configs(h100(), without_budget, spec, max_tokens), Failure);
}

TEST_F(RecordTest, OneThatGotNoTimeFollowsTheCurrentDefault) {
  record.candidates_tried = 0;
  store_with(to_string(record.config), "retired-family");
  const Choices choices = choose_unsearched(h100());
  EXPECT_EQ(choices.configs, runtime::default_configs(spec, {}, max_tokens));
  EXPECT_TRUE(records.find(hardware, record.tokens));
  EXPECT_THAT(warnings, ElementsAre());
}

TEST_F(RecordTest, ABuildWithoutAGpuSeesTheRecordsOfReadOnlyLayers) {
  ASSERT_TRUE(records.store(hardware, record));
  const runtime::Compiler builder({.cache = {.read_only = {folder.path()}}}, {});
  const auto defaults = runtime::default_configs(spec, {}, max_tokens);
  auto tuned = defaults;
  tuned.back().config = record.config;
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
