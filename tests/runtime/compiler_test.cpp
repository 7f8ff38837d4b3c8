#include "runtime/compiler.hpp"

#include <csignal>
#include <latch>
#include <set>
#include <thread>

#include "runtime/cores.hpp"
#include "tests/cache/disk.hpp"
#include "tests/runtime/described.hpp"
#include "tests/runtime/stand_in.hpp"

namespace moejit::runtime {
namespace {

namespace fs = std::filesystem;
using stand_in::state;
using testing::Contains;
using testing::IsEmpty;

const Source first{"first", "extern \"C\" __global__ void first(int* x) { *x = 1; }"};
const Source second{"second", "extern \"C\" __global__ void second(int* x) { *x = 2; }"};

class CompilerTest : public testing::Test {
 protected:
  CompilerTest() { state() = {}; }

  /// As a new process would get it.
  [[nodiscard]] std::string cubin(const Source& source) const {
    return Compiler(settings, target, driver_version).cubins({&source, 1}).at(0)->bytes;
  }

  ScratchFolder scratch;
  const fs::path root = scratch.path();
  std::vector<std::string> warnings;
  Settings settings{.cache = {.writable = root}, .nvrtc = stand_in::library_path(), .log = warnings_into(warnings)};
  codegen::Target target;
  int driver_version = 0;
};

TEST(CubinKey, CoversTheTextEachHeaderByteTheOptionsAndTheArchitecture) {
  const auto key = [](std::string_view text, std::string_view header, const std::vector<std::string>& options) {
    const codegen::Header headers[] = {{"a.hpp", header}};
    return cubin_key(text, options, headers_digest(headers));
  };
  const std::vector<std::string> options = codegen::compile_options({.sm = 90});
  std::vector<std::string> one_more = options;
  one_more.emplace_back("-lineinfo");
  const std::set keys = {key("text", "int a;", options),
                         key("texT", "int a;", options),
                         key("text", "int b;", options),
                         key("text", "int a;", one_more),
                         key("text", "int a;", codegen::compile_options({.sm = 89})),
                         key("text", "int a;", codegen::compile_options({.sm = 90, .portable = true}))};
  EXPECT_EQ(keys.size(), 6U);
}

TEST_F(CompilerTest, CompilesEachDistinctSourceOnceAndThenReadsIt) {
  const Source sources[] = {first, second, first};
  for (const int compiled : {2, 0}) {
    Compiler compiler(settings, target);
    const std::vector<SharedCubin> cubins = compiler.cubins(sources);
    for (int i = 0; i < 3; ++i) EXPECT_EQ(cubins.at(i)->bytes, sources[i].text);
    EXPECT_EQ(compiler.counts().compiled, compiled);
    EXPECT_EQ(compiler.counts().cached, 2 - compiled);
  }
  EXPECT_EQ(state().compiles, 2);
}

TEST_F(CompilerTest, CompilesOnSeveralCoresAtOnce) {
  if (usable_cores() < 2) GTEST_SKIP() << "There is one core";
  std::latch both_started(2);
  state().while_compiling = [&] { both_started.arrive_and_wait(); };
  EXPECT_EQ(Compiler(settings, target).cubins(std::array{first, second}).size(), 2U);
}

TEST_F(CompilerTest, AContainersQuotaLimitsTheCores) {
  const std::size_t all = usable_cores(root);
  const auto with = [&](const char* file, const char* text) {
    overwrite(root / file, text);
    return usable_cores(root);
  };
  EXPECT_EQ(with("cpu.max", "50000 100000\n"), 1U);
  EXPECT_EQ(with("cpu.max", "900000000 100000\n"), all);
  EXPECT_EQ(with("cpu.max", "max 100000\n"), all);
  fs::create_directory(root / "cpu");
  overwrite(root / "cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(with("cpu/cpu.cfs_quota_us", "100000\n"), 1U);
  EXPECT_EQ(with("cpu/cpu.cfs_quota_us", "-1\n"), all);
}

TEST_F(CompilerTest, CandidatesReachTheDiskOnlyWhenAPlanWantsThem) {
  Compiler compiler(settings, target);
  EXPECT_NE(compiler.attempt(std::array{first, second}).at(1).cubin, nullptr);
  EXPECT_THAT(files_under(root), IsEmpty());
  compiler.cubins({&second, 1});
  EXPECT_EQ(files_under(root).size(), 1U);
  EXPECT_EQ(state().compiles, 2);
}

TEST_F(CompilerTest, SixteenProcessesOfFourThreadsLeaveOneValidEntry) {
  state().while_compiling = [] { std::this_thread::sleep_for(std::chrono::milliseconds(100)); };
  std::vector<pid_t> children(16);
  for (pid_t& child : children) {
    child = start_child([&] {
      std::array<std::jthread, 4> threads;
      for (std::jthread& thread : threads) thread = std::jthread([&] { EXPECT_EQ(cubin(first), first.text); });
      threads = {};
      EXPECT_THAT(warnings, IsEmpty());
    });
  }
  for (const pid_t child : children) EXPECT_TRUE(succeeds(child));
  EXPECT_EQ(files_under(root).size(), 1U);
  EXPECT_EQ(cubin(first), first.text);
  EXPECT_EQ(state().compiles, 0);
}

TEST_F(CompilerTest, AKilledOrPausedCompileHoldsNobodyUp) {
  for (const auto& [signal, source] : {std::pair{SIGKILL, first}, std::pair{SIGSTOP, second}}) {
    const pid_t child = start_child([&, signal = signal, source = source] {
      state().while_compiling = [signal] { raise(signal); };
      EXPECT_EQ(cubin(source), source.text);
    });
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, WUNTRACED), child);
    EXPECT_EQ(WIFSTOPPED(status) ? WSTOPSIG(status) : WTERMSIG(status), signal);
    EXPECT_EQ(cubin(source), source.text);
    if (signal == SIGSTOP) {
      EXPECT_TRUE(kill(child, SIGCONT) == 0 && succeeds(child));
    }
  }
  EXPECT_EQ(files_under(root).size(), 2U);
}

TEST_F(CompilerTest, ServesFromMemoryWhenNothingCanBeWritten) {
  overwrite(root / "file", "");
  settings.cache.writable = root / "file" / "cache";
  Compiler compiler(settings, target);
  EXPECT_EQ(compiler.cubins(std::array{first, second}).at(1)->bytes, second.text);
  EXPECT_EQ(warnings.size(), 1U);
}

TEST_F(CompilerTest, AMovedReadOnlyCacheServesAStrangerWithNoHomeAndNoCompiler) {
  settings.cache.writable = root / "built";
  ASSERT_EQ(cubin(first), first.text);
  const fs::path shipped = root / "shipped";
  fs::rename(root / "built", shipped);
  fs::permissions(root, fs::perms{0755});
  for (const fs::path& path : {files_under(shipped).at(0), shipped / "entries", shipped})
    fs::permissions(path, fs::perms{0555});

  for (const char* variable : {"MOEJIT_CACHE_PATH", "MOEJIT_CACHE_DIR"}) {
    EXPECT_TRUE(succeeds(start_child([&] {
      become_unprivileged();
      clearenv();
      setenv(variable, shipped.c_str(), 1);
      setenv("MOEJIT_NVRTC", (root / "absent.so").c_str(), 1);
      settings = settings_from_environment();
      settings.log = warnings_into(warnings);
      EXPECT_EQ(cubin(first), first.text);
      EXPECT_THAT([&] { return cubin(second); },
                  fails_with("kernel second for sm_90a", "not in the cache", "absent.so"));
      EXPECT_THAT(warnings, IsEmpty());
    })));
  }
  EXPECT_EQ(files_under(root).size(), 1U);
  for (const fs::path& folder : {shipped, shipped / "entries"}) fs::permissions(folder, fs::perms::owner_all);
}

TEST_F(CompilerTest, WithCompilingOffAMissNamesTheKernelAndTheCommand) {
  settings.no_compile = true;
  EXPECT_THAT([&] { return cubin(first); }, fails_with("kernel first", "moejit build MODEL --arch sm_90a --cache"));
  EXPECT_EQ(state().compiles, 0);
}

TEST_F(CompilerTest, NvrtcMustSuitTheDriverAndTheGpu) {
  driver_version = 12040;
  EXPECT_THAT([&] { return cubin(first); }, fails_with("NVRTC 13.0", "CUDA 12.4"));
  state().nvrtc_version = 12080;
  EXPECT_EQ(cubin(first), first.text);
  EXPECT_THAT(state().last_options, testing::Not(Contains("--no-cache")));
  target.sm = 100;
  EXPECT_THAT([&] { return cubin(first); }, fails_with("NVRTC 12.8", "sm_100", "sm_90"));
}

TEST_F(CompilerTest, ACubinTooNewForTheDriverIsAMiss) {
  ASSERT_EQ(cubin(first), first.text);
  EXPECT_THAT(state().last_options, Contains("--no-cache"));
  driver_version = 12040;
  settings.no_compile = true;
  EXPECT_THAT([&] { return cubin(first); }, fails_with("NVRTC 13.0", "CUDA 12.4", "name an NVRTC 12"));
  settings.no_compile = false;
  state().nvrtc_version = 12040;
  EXPECT_EQ(cubin(first), first.text);
  EXPECT_EQ(state().compiles, 2);
}

TEST_F(CompilerTest, RealNvrtcGivesACubinOrItsLog) {
  const Settings found = settings_from_environment();
  settings.nvrtc = found.nvrtc;
  settings.cuda_home = found.cuda_home;
  const Source broken{"broken", "__global__ void broken() { not_declared(); }"};
  EXPECT_THAT([&] { return cubin(broken); }, fails_with("kernel broken", "not_declared"));
  EXPECT_THAT(files_under(root), IsEmpty());

  const auto attempts = Compiler(settings, target).attempt(std::array{broken, first});
  EXPECT_TRUE(attempts.at(0).error);
  ASSERT_TRUE(attempts.at(1).cubin);
  EXPECT_THAT(attempts[1].cubin->bytes, testing::StartsWith("\177ELF"));
}

TEST(Settings, ComeFromTheEnvironment) {
  EXPECT_TRUE(succeeds(start_child([] {
    const auto with = [](const char* name, const char* value) {
      setenv(name, value, 1);
      return settings_from_environment();
    };
    clearenv();
    EXPECT_EQ(with("HOME", "").cache.writable, "");
    EXPECT_EQ(with("HOME", "/home/a").cache.writable, "/home/a/.cache/moejit");
    EXPECT_EQ(with("XDG_CACHE_HOME", "relative").cache.writable, "/home/a/.cache/moejit");
    EXPECT_EQ(with("XDG_CACHE_HOME", "/xdg").cache.writable, "/xdg/moejit");
    EXPECT_TRUE(with("MOEJIT_CACHE_DIR", "").cache.must_be_private);
    EXPECT_EQ(with("MOEJIT_CACHE_DIR", "/named").cache.writable, "/named");
    EXPECT_THAT(with("MOEJIT_CACHE_PATH", "/a b::/c:").cache.read_only, testing::ElementsAre("/a b", "/c"));
    EXPECT_TRUE(with("MOEJIT_TUNE", "").tune);
    EXPECT_FALSE(with("MOEJIT_TUNE", "Off").tune);
    EXPECT_TRUE(with("MOEJIT_NO_COMPILE", "1").no_compile);
    EXPECT_THAT([&] { return with("MOEJIT_TUNE", "maybe").tune; }, fails_with("MOEJIT_TUNE is 'maybe'"));
  })));
}

}  // namespace
}  // namespace moejit::runtime
