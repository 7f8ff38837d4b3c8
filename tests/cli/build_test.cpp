// What `moejit build` leaves is what the library then looks for.
#include <random>

#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "moejit/import.hpp"
#include "moejit/ops.hpp"
#include "tests/cli/program.hpp"
#include "tests/cli/records.hpp"

namespace moejit {
namespace {

class Build : public Cli {
 protected:
  Build() {
    stand_in::state() = {};
    options.max_tokens = 2;
    options.no_compile = true;
    options.cache_dir = folder.path() / "it's a $cache";
    options.cache_path = "";
  }

  /// Empty if nothing is missing. The stand-in has no memory, which an importer asks for once it has its kernels.
  static std::string miss_of(const std::function<void()>& make) {
    try {
      make();
    } catch (const Error& error) {
      if (error.status() != MOEJIT_CUDA_ERROR) return error.what();
    }
    return "";
  }

  void expect_its_command_mends(const std::function<void()>& make) {
    const std::string miss = miss_of(make);
    ASSERT_THAT(miss, testing::ContainsRegex("^kernel moejit_.* run `moejit build .*`$"));
    const std::size_t start = miss.find("build --");
    const Result result = run(miss.substr(start, miss.size() - start - 1));
    EXPECT_EQ(result.status, 0) << miss << "\n" << result.err;
    EXPECT_EQ(miss_of(make), "") << miss;
    std::filesystem::remove_all(*options.cache_dir);
  }

  Options options;
  const Spec layer{.experts = 8, .top_k = 2, .hidden = 128, .intermediate = 128};
};

/// Tries a random value in each field, and keeps those that leave a buildable Spec.
Spec varied(Spec spec, std::mt19937& random) {
  for (int round = 0; round < 3; ++round) {
    codegen::for_each_field(spec, [&]<class T>(const char*, T& field) {
      const T before = field;
      if constexpr (std::is_enum_v<T>) {
        field = static_cast<T>(random() % codegen::names<T>.size());
      } else if constexpr (std::is_same_v<T, float>) {
        field = std::uniform_real_distribution(-3.0F, 3.0F)(random) * (random() % 2 == 0 ? 1 : 1e-9F);
      } else {
        field = static_cast<T>(random() % 3 == 0 ? 1 << random() % 9 : 0);
      }
      try {
        codegen::check_buildable(spec, 2);
      } catch (const Failure&) {
        field = before;
      }
    });
  }
  return spec;
}

TEST_F(Build, AMissNamesACommandThatBuildsAnySpec) {
  std::mt19937 random(7);
  Spec gemm = codegen::grouped_gemms_of(layer)[0];
  gemm.weights = WeightFormat::int4;
  gemm.weight_layout = WeightLayout::marlin;
  for (int round = 0; round < 24; ++round) {
    const Spec spec = round == 0 ? gemm : varied(round % 4 == 0 ? gemm : layer, random);
    options.portable = round % 5 == 4;
    options.max_tokens = round == 1 ? 20000 : 2;
    expect_its_command_mends([&] { const Plan plan(spec, options); });
  }
}

TEST_F(Build, SoDoesTheMissOfAnOpOrAnImporter) {
  expect_its_command_mends([&] { Op(OpKind::sum, {.top_k = 3, .hidden = 101, .dtype = DType::fp32}, options); });
  expect_its_command_mends([&] { Op(OpKind::align, {.experts = 5, .expert_map = true}, options); });
  Spec packed = layer;
  packed.weights = WeightFormat::int4;
  packed.zero_points = true;
  expect_its_command_mends([&] { Importer(packed, MOEJIT_CHECKPOINT_AWQ, options); });
}

TEST_F(Build, CoversAllThatAModelsUserCallsOnEachArchitecture) {
  options.cache_dir = folder.path() / "cache";
  report(
      "build qwen3-30b --tp 1,2 --weights int4 --act-order --routed-scale 2 --arch sm_80,sm_90a --max-tokens 2 --cache "
      "cache");
  for (const auto& [sm, width] : {std::pair{80, 768}, std::pair{90, 384}}) {
    stand_in::state().sm = sm;
    Spec spec{.experts = 128, .top_k = 8, .hidden = 2048, .intermediate = width, .weights = WeightFormat::int4};
    spec.act_order = true;
    options.max_tokens = 2;
    EXPECT_EQ(miss_of([&] { const Plan unrouted(spec, options); }), "");
    spec.routed_scale = 2;
    EXPECT_EQ(miss_of([&] { const Plan plan(spec, options); }), "");
    for (int kind = 0; kind <= MOEJIT_OP_SUM; ++kind) {
      EXPECT_EQ(miss_of([&] { Op(static_cast<OpKind>(kind), spec, options); }), "");
    }
    for (const moejit_checkpoint kind : {MOEJIT_CHECKPOINT_GPTQ, MOEJIT_CHECKPOINT_COMPRESSED_TENSORS}) {
      EXPECT_EQ(miss_of([&] { Importer(spec, kind, options); }), "");
    }
    options.max_tokens *= spec.top_k;
    for (const Spec& gemm : codegen::grouped_gemms_of(spec))
      EXPECT_EQ(miss_of([&] { const Plan plan(gemm, options); }), "");
  }
}

TEST_F(Build, RecordsAloneSayWhatToBuild) {
  overwrite(folder.path() / "tuned.json", record_text(tuned_config, 4));
  EXPECT_EQ(run("build --records tuned.json --max-tokens 1 --cache cache --no-compile").status, 1);
  EXPECT_FALSE(std::filesystem::exists(folder.path() / "cache"));
  EXPECT_EQ(report("build --records tuned.json --max-tokens 1 --cache cache")["arch"], "sm_90a");
  options.cache_dir = folder.path() / "cache";
  options.max_tokens = 4;
  EXPECT_EQ(Plan(layer, options).config(4), tuned_config);
}

TEST_F(Build, ACheckFailsForACacheThatWasBuiltWithoutTheRecords) {
  overwrite(folder.path() / "tuned.json", record_text(tuned_config));
  const std::string command = "build --arch sm_90a --max-tokens 1 --no-extras --cache cache " + small_layer;
  report(command);
  EXPECT_THAT(run(command + " --records tuned.json --no-compile").err, HasSubstr("lacks the given record"));
  report(command + " --records tuned.json");
  report(command + " --records tuned.json --no-compile");
  EXPECT_THAT(run(command + " --records cache/entries --no-compile").err, HasSubstr("no records in cache/entries"));
}

TEST_F(Build, PortableAppliesToTheRecordsArchitectures) {
  overwrite(folder.path() / "tuned.json", record_text(tuned_config));
  report("build --records tuned.json --portable --max-tokens 2 --no-extras --cache cache");
  options.cache_dir = folder.path() / "cache";
  options.portable = true;
  EXPECT_EQ(miss_of([&] { Plan(layer, options); }), "");
}

TEST_F(Build, AMissNamesAReadOnlyCacheThatCannotBeOpened) {
  overwrite(folder.path() / "kernels.tar.gz", "");
  options.cache_path = fmt::format("{0}/unmounted:{0}/kernels.tar.gz", folder.path().native());
  const std::string miss = miss_of([&] { Plan(layer, options); });
  EXPECT_THAT(miss, HasSubstr("unmounted cannot be opened: No such file"));
  EXPECT_THAT(miss, HasSubstr("kernels.tar.gz cannot be opened: Not a directory"));
}

TEST_F(Build, AMissAndAWarningNameWhatOnlyTheBuilderMayRead) {
  report("build --arch sm_90a --max-tokens 2 --no-extras --cache shipped " + small_layer);
  namespace fs = std::filesystem;
  for (const fs::path& above : {folder.path(), folder.path() / "shipped"}) fs::permissions(above, fs::perms::all);
  for (const fs::path& entry : files_under(folder.path() / "shipped")) fs::permissions(entry, fs::perms::none);
  std::string log;
  options.cache_path = folder.path() / "shipped";
  options.log = [&](auto /*level*/, std::string_view message) { log += message; };
  EXPECT_TRUE(succeeds(start_child([&] {
    become_unprivileged();
    const auto names_a_file = testing::ContainsRegex("may not read .*shipped/entries/");
    EXPECT_THAT(miss_of([&] { Plan(layer, options); }), names_a_file);
    EXPECT_THAT(log, names_a_file);
  })));
}

TEST_F(Build, AnOlderNvrtcReplacesKernelsTooNewForTheDriver) {
  options.nvrtc = stand_in::library_path();
  Options building = options;
  building.no_compile = false;
  const int kernels = build_cache(layer, "sm_90a", building).compiled;
  stand_in::state().nvrtc_version = 12040;
  EXPECT_EQ(build_cache(layer, "sm_90a", building).compiled, kernels);
  EXPECT_EQ(Plan(layer, options).stats().cached, kernels);
}

TEST_F(Build, MakesRoomWithOtherKernelsOrSaysThatItCannot) {
  const std::string command = "build --arch sm_90a --max-tokens 1 --no-extras --cache cache " + small_layer;
  const int kernels = report(command)["compiled"];
  report(command + " --dtype fp16");
  variables = fmt::format("MOEJIT_CACHE_LIMIT={}", 4096 * kernels);
  report(command + " --routed-scale 2");
  EXPECT_EQ(report(command + " --routed-scale 2 --no-compile")["cached"], kernels);
  EXPECT_EQ(std::ssize(files_under(folder.path() / "cache")), kernels);
  variables = "MOEJIT_CACHE_LIMIT=1k";
  const auto before = files_under(folder.path() / "cache");
  EXPECT_THAT(run(command).err, HasSubstr("raise MOEJIT_CACHE_LIMIT"));
  EXPECT_THAT(files_under(folder.path() / "cache"), testing::UnorderedElementsAreArray(before));
}

}  // namespace
}  // namespace moejit
