#include <gmock/gmock.h>

#include <fstream>

#include "cli/bench_choice.hpp"
#include "cli/bench_report.hpp"
#include "codegen/choice.hpp"
#include "tests/scratch_folder.hpp"
#include "tuning/weights.hpp"

namespace moejit::cli {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;
using ::testing::ThrowsMessage;

constexpr Spec spec{.experts = 8, .top_k = 2, .hidden = 256, .intermediate = 128};

struct SuiteTest : testing::Test {
  ScratchFolder folder;
  const std::string header = "layer,experts,top_k,hidden,intermediate,weights,tokens,best_peer_us\n";

  [[nodiscard]] std::string save(const std::string& text) const {
    const std::filesystem::path path = folder.path() / "file";
    std::ofstream(path) << text;
    return path;
  }
  void expect_refusal(const std::string& text, const std::string& message) const {
    EXPECT_THAT([&] { (void)read_suite(save(text)); }, ThrowsMessage<Failure>(HasSubstr(message))) << text;
  }
};

TEST_F(SuiteTest, ReadsAFileAsASpreadsheetSavesIt) {
  const auto rows = read_suite(
      save("\xEF\xBB\xBF\r\n\"Tokens\", Weights ,TOP_K,Experts,hidden,intermediate,Layer,Best Peer US,,\r\n,,,\r\n"
           "16,FP16,2,\"8\", 256.0,128,\"a, \"\"b\"\"\",12.5,,\r\n\r\n4,int4,2,8,256,128"));
  ASSERT_EQ(rows.size(), 2U);
  Spec half = spec;
  half.dtype = DType::fp16;
  EXPECT_EQ(rows[0].spec, half);
  EXPECT_EQ(rows[0].layer, "a, \"b\"");
  EXPECT_EQ(rows[0].tokens, 16);
  EXPECT_EQ(rows[0].best_peer_us, 12.5);
  EXPECT_THAT(rows[0].other_cells, ElementsAre(Pair("best_peer_us", "12.5")));
  EXPECT_EQ(rows[1].spec.weights, WeightFormat::int4);
  EXPECT_FALSE(rows[1].best_peer_us);
}

TEST_F(SuiteTest, NamesTheLineAndTheValueThatItCannotRead) {
  expect_refusal("", "has no rows");
  expect_refusal("experts;top_k;hidden\n8;2;256\n", "line 1: the header has no column 'experts'");
  expect_refusal("experts\r8\r", "carriage return");
  expect_refusal("Tokens," + header, "'tokens' twice");
  expect_refusal(header + "\na,8,2,256,128,bf16,1.024,\n", "line 3: tokens is '1.024'");
  expect_refusal(header + "a,8,2,256,128,bf16,0,\n", "tokens is 0");
  expect_refusal(header + "a,8,9,256,128,bf16,1,\n", "top_k is 9");
  expect_refusal(header + "a,8,2,256,128,int3,1,\n", "'int3'");
  expect_refusal(header + "a,8,2,256,128,bf16,1,\"12,5\"\n", "best_peer_us is '12,5'");
  expect_refusal(header + "a,8,2,256,128,bf16,1,12,5\n", "9 cells");
  expect_refusal(header + "\"a,8,2,256,128,bf16,1\n", "line 2: a quote is not closed");
}

TEST_F(SuiteTest, SelectsRowsOfTheShippedSuite) {
  BenchOptions options;
  options.suite = MOEJIT_SUITE;
  EXPECT_EQ(choose_rows(options).front().size(), 72U);
  options.model.fields = {{"weights", "bf16"}, {"dtype", "fp16"}};
  EXPECT_EQ(choose_rows(options).front().size(), 32U);
  options.layers = {"Mixtral-8x7B"};
  options.tokens = {4};
  const auto rows = choose_rows(options).front();
  ASSERT_EQ(rows.size(), 1U);
  EXPECT_EQ(rows[0].spec,
            (Spec{.experts = 8, .top_k = 2, .hidden = 4096, .intermediate = 14336, .dtype = DType::fp16}));
  EXPECT_EQ(rows[0].distinct_experts, 5.58);
  options.tokens = {5};
  EXPECT_THROW((void)choose_rows(options), Failure);
}

TEST_F(SuiteTest, RerunsRowsInAnotherFormatWithoutTheirRecordedTimes) {
  BenchOptions options;
  options.suite = MOEJIT_SUITE;
  options.model.fields = {{"weights", "mxfp4"}};
  options.as_weights = "NVFP4";
  const auto rows = choose_rows(options).front();
  ASSERT_EQ(rows.size(), 8U);
  EXPECT_EQ(rows[0].spec.weights, WeightFormat::nvfp4);
  EXPECT_TRUE(rows[0].distinct_experts);
  EXPECT_FALSE(rows[0].best_peer_us);
}

TEST_F(SuiteTest, RefusesAVariantThatSelectsOtherLayers) {
  BenchOptions options;
  options.suite = MOEJIT_SUITE;
  options.model.fields = {{"weights", "fp8_block"}};
  options.variants = {"weights=int4"};  // As many rows, of other shapes
  EXPECT_THAT([&] { (void)choose_rows(options); }, ThrowsMessage<Failure>(HasSubstr("changes which rows")));
}

TEST(ReadLimit, CountsTheBytesOfACheckpoint) {
  const auto bytes_of = [](Spec format) {
    format.hidden = 256;
    return tuning::checkpoint_bytes(format, 128);
  };
  using enum WeightFormat;
  constexpr double weights = 3 * 256 * 128;
  EXPECT_EQ(bytes_of({}), weights * 2);
  EXPECT_EQ(bytes_of({.weights = fp8_block}), weights + 6 * 4);
  EXPECT_EQ(bytes_of({.weights = int4}), weights * (0.5 + 2.0 / 128));
  EXPECT_EQ(bytes_of({.weights = int4, .group_size = 32, .zero_points = true}), weights * (0.5 + 2.5 / 32));
  EXPECT_EQ(bytes_of({.weights = int8, .group_size = 0}), weights + 512 * 2);
  EXPECT_EQ(bytes_of({.weights = mxfp4}), weights * (0.5 + 1.0 / 32));
  EXPECT_EQ(bytes_of({.weights = nvfp4}), weights * (0.5 + 1.0 / 16) + 3 * 4);
}

TEST_F(SuiteTest, TimesEachLegalNamedConfigOnce) {
  const auto candidates = codegen::candidate_configs(spec, {}, 256);
  codegen::Config illegal = candidates.at(1);
  illegal.up.depth += 1;
  const std::string file =
      save(fmt::format("\xEF\xBB\xBF# mine\r\n{0}\r\n\r\n{1}\r\n{0}", to_string(candidates[1]), to_string(illegal)));
  const SuiteRow row{.layer = "a", .spec = spec, .tokens = 256};
  const auto programs = programs_for(row, {}, read_configs({"default", "@" + file}), false);
  ASSERT_EQ(programs.size(), 2U);
  EXPECT_EQ(programs[0].config, candidates[0]);
  EXPECT_EQ(programs[1].config, candidates[1]);
  EXPECT_EQ(programs_for(row, {}, read_configs({"default"}), true).size(), candidates.size());
  EXPECT_THROW((void)read_configs({"fastest"}), Failure);
}

TEST_F(SuiteTest, ReportsCsvThatReadsBackAndMeansOfTheFastestRightConfigs) {
  const auto rows = read_suite(save(header + "\"=1+1,\"\"x\"\"\",8,2,256,128,bf16,1,20\nb,8,2,256,128,bf16,4,80\n"));
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  BenchReport report(BenchReport::Format::csv, "GPU");
  report.add(rows[0], {.time_us = 15});
  report.add(rows[0], {.time_us = 10});
  report.add(rows[1], {.status = "wrong: row 0", .time_us = 1, .error = INFINITY});
  report.add(rows[1], {.time_us = 10});
  report.finish();
  const std::string table = testing::internal::GetCapturedStderr();
  const auto again = read_suite(save(testing::internal::GetCapturedStdout()));
  EXPECT_THAT(table, AllOf(HasSubstr("wrong: row 0"), HasSubstr("over 2 rows: geometric mean 4.000, least 2.000")));
  ASSERT_EQ(again.size(), 4U);
  EXPECT_EQ(again[0].layer, "'=1+1,\"x\"");
  EXPECT_EQ(again[3].spec, spec);
  EXPECT_THAT(again[3].other_cells, testing::IsSupersetOf({Pair("time_us", "10.0"), Pair("speedup", "8.0")}));
}

}  // namespace
}  // namespace moejit::cli
