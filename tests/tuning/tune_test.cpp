// The parts of `moejit tune` around the search: its child process, its journal and its input.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "cli/compile_processes.hpp"
#include "cli/tune_histogram.hpp"
#include "codegen/choice.hpp"
#include "codegen/error.hpp"
#include "runtime/compiler.hpp"
#include "tests/scratch_folder.hpp"
#include "tuning/watch.hpp"

namespace moejit::tuning {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;

constexpr Spec tuned_layer{.experts = 4, .top_k = 2, .hidden = 256, .intermediate = 128};

auto refusal(const std::string& text) { return testing::ThrowsMessage<Failure>(HasSubstr(text)); }

struct TuneTest : testing::Test {
  ScratchFolder folder;
  Journal journal{folder.path() / "journals" / "one.jsonl"};
  codegen::Config config = codegen::default_config(tuned_layer, {}, 64);

  [[nodiscard]] std::vector<double> shares_in(const std::string& text) const {
    std::ofstream(folder.path() / "counts.csv") << text;
    return cli::Histogram(folder.path() / "counts.csv").shares_of_layer({"the layer", tuned_layer});
  }
};

TEST_F(TuneTest, ATrialThatFaultsCrashesOrHangsIsNotedAndTheWorkGoesOn) {
  const auto work = [&](Watch& watch) {
    watch.note_losses_in(journal);
    for (auto tokens = static_cast<int>(journal.read().outcomes.size()); tokens < 5; ++tokens) {
      watch.begin({tokens, config}, tokens == 3 ? 0.05 : 60);
      if (tokens == 1) watch.lose("an illegal address");
      if (tokens == 2) std::abort();
      if (tokens == 3) ::sleep(5);
      watch.end();
      journal.add({{tokens, config}, {1}}, 0);
    }
    return 7;
  };
  EXPECT_EQ(run_watched(work, discard_log), 7);
  const auto fault = [](auto matcher) { return Field(&Outcome::fault, matcher); };
  EXPECT_THAT(journal.read().outcomes, ElementsAre(fault(""), fault("an illegal address"), fault(HasSubstr("Aborted")),
                                                   fault(HasSubstr("had not ended")), fault("")));
}

TEST_F(TuneTest, NoTrialIsBlamedForAnErrorOrAKill) {
  const auto throws = [](Watch&) -> int { throw Failure(Fault::io, "no GPU"); };
  EXPECT_THAT([&] { return run_watched(throws, discard_log); }, refusal("no GPU"));
  const auto is_killed = [&](Watch& watch) {
    watch.note_losses_in(journal);
    watch.begin({1, config}, 60);
    return ::raise(SIGKILL);
  };
  EXPECT_THAT([&] { return run_watched(is_killed, discard_log); }, refusal("the same command goes on"));
  EXPECT_THAT(journal.read().outcomes, ElementsAre());
}

TEST_F(TuneTest, TheChildDiesWithItsParent) {
  std::array<int, 2> pipe{};
  ASSERT_EQ(::pipe(pipe.data()), 0);
  const pid_t parent = ::fork();
  if (parent == 0) {
    const auto orphan = [&](Watch&) {
      ::kill(::getppid(), SIGKILL);
      ::sleep(5);
      return static_cast<int>(::write(pipe[1], "!", 1));
    };
    std::_Exit(run_watched(orphan, discard_log));
  }
  ::close(pipe[1]);
  char survived = 0;
  EXPECT_EQ(::read(pipe[0], &survived, 1), 0);
  ::close(pipe[0]);
  ::waitpid(parent, nullptr, 0);
}

TEST_F(TuneTest, AJournalThatWasCutShortLosesOnlyItsLastEntry) {
  journal.add({{64, config}, {10, 11}, "", 0.5}, 1);
  journal.add({{128, config}, {20, 21}, "", 0.5}, 2);
  std::filesystem::resize_file(journal.file(), std::filesystem::file_size(journal.file()) - 9);
  journal.add({{256, config}, {}, "wrong \xFF"}, 3);
  journal.finish("{}", 4);
  const Journal::Contents contents = journal.read();
  ASSERT_EQ(contents.outcomes.size(), 2U);
  EXPECT_EQ(contents.outcomes[0].reading.skewed_us, 11);
  EXPECT_EQ(contents.outcomes[1].trial.config, config);
  EXPECT_FALSE(contents.outcomes[1].passed());
  EXPECT_EQ(contents.seconds, 4);
  EXPECT_EQ(contents.result, "{}");
  journal.remove();
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST_F(TuneTest, AHistogramIsReadAsPeopleSaveIt) {
  EXPECT_THAT(shares_in("expert,count\n0,5\n2,7\n"), ElementsAre(5, 0, 7, 0));
  EXPECT_THAT(shares_in("\xEF\xBB\xBF"
                        "Count, Layer, EXPERT\r\n\r\n5,0,0\r\n\"3\",0,2\r\n4,1,2"),
              ElementsAre(5, 0, 7, 0));
  EXPECT_THAT(cli::Histogram(folder.path() / "counts.csv").shares_of_gemm({.experts = 2}), ElementsAre(7, 0));
  EXPECT_THAT([&] { return shares_in("5,7\n"); }, refusal("line 1: the header must have one column 'expert'"));
  EXPECT_THAT([&] { return shares_in("expert,count\n0,-1\n"); }, refusal("line 2: count is '-1'"));
  EXPECT_THAT([&] { return shares_in("expert,count\n0,1,000\n"); }, refusal("it has 3 cells"));
  EXPECT_THAT([&] { return shares_in("expert,count\n0,1\n4,1\n"); }, refusal("numbered from 0 to 3"));
  EXPECT_THAT([&] { return shares_in("expert,count\n0,1\n"); }, refusal("each token of the layer chooses 2"));
}

TEST_F(TuneTest, AHistogramMayHaveARowForEachExpertOfEachLayer) {
  std::string text = "layer,expert,count\n";
  for (int row = 0; row < 61 * 384; ++row) text += fmt::format("{},{},1\n", row / 4, row % 4);
  EXPECT_THAT(shares_in(text), testing::Each(61 * 96));
}

TEST(CompileProcesses, GiveWhatThisProcessWould) {
  runtime::Settings settings = runtime::settings_from_environment();
  settings.cache = {};
  settings.no_compile = false;
  runtime::Compiler here(settings, {});
  cli::CompileProcesses processes(settings);
  processes.serve(settings);
  const std::array<runtime::Source, 2> sources{
      {{"empty", R"(extern "C" __global__ void empty() {})"}, {"bad", "nonsense"}}};
  const auto attempts = runtime::Compiler(settings, {}).attempt(sources);
  const runtime::SharedCubin expected = here.cubins({sources.data(), 1}).front();
  ASSERT_TRUE(attempts[0].cubin && attempts[1].error);
  EXPECT_EQ(attempts[0].cubin->bytes, expected->bytes);
  EXPECT_EQ(attempts[0].cubin->compiler_version, expected->compiler_version);
  EXPECT_THAT([&] { std::rethrow_exception(attempts[1].error); }, refusal("nonsense"));
}

TEST(ModelSet, HasEachDistinctLayerOfEveryModelAndShardingThatWorks) {
  cli::ModelSet models;
  models.tp = {1, 2, 7};
  models.model.names = {"qwen3-30b", "olmoe-1b-7b", "qwen3-30b"};
  const std::vector<cli::NamedSpec> layers = cli::distinct_layers(models);
  const auto named = [](const char* name) { return Field(&cli::NamedSpec::name, name); };
  EXPECT_THAT(layers,
              ElementsAre(named("qwen3-30b"), named("qwen3-30b tp2"), named("olmoe-1b-7b"), named("olmoe-1b-7b tp2")));
  EXPECT_EQ(cli::distinct_grouped_gemms(layers).front().max_tokens, 8 * models.max_tokens);
  EXPECT_THAT(cli::distinct_routed_experts({layers.front()}), ElementsAre());
  models.model.names = {"qwen3.5-35b"};
  EXPECT_EQ(cli::distinct_routed_experts(cli::distinct_layers(models)).at(0).spec.shared_intermediate, 0);
  models.tp = {7};
  EXPECT_THROW(std::ignore = cli::distinct_layers(models), Failure);
}

}  // namespace
}  // namespace moejit::tuning
