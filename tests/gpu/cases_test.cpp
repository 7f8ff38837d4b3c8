// The table of cases, and those that only a GPU can run.
#include <gtest/gtest.h>

#include "tests/gpu/gpu.hpp"

namespace moejit::gpu {
namespace {

bool suits_gpu(const cases::Case& test) {
  return test.kernels.family != codegen::Family::wgmma || device().target.has_wgmma();
}

std::set<std::string> selected_tests() {
  std::set<std::string> names;
  const testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  for (int i = 0; i < tests.total_test_suite_count(); ++i) {
    const testing::TestSuite& suite = *tests.GetTestSuite(i);
    for (int j = 0; j < suite.total_test_count(); ++j) {
      if (suite.GetTestInfo(j)->should_run())
        names.insert(fmt::format("{}.{}", suite.name(), suite.GetTestInfo(j)->name()));
    }
  }
  return names;
}

class Cases : public testing::Environment {
 public:
  Cases() {
    add_crowding_cases(table_);
    add_large_cases(table_);
    cases::register_tests(table_, run);
  }

  /// Compiles the kernels of all the selected cases at once, on every core.
  void SetUp() override {
    if (!runtime::has_gpu()) return;
    const std::set<std::string> selected = selected_tests();
    std::map<bool, std::vector<codegen::Program>> by_portability;
    for (const cases::Case& test : table_.cases) {
      if (!selected.contains(fmt::format("{}.{}", test.suite, test.name())) || !suits_gpu(test)) continue;
      try {
        for (const cases::Layer& layer : test.layers(device().target)) {
          by_portability[layer.program.target.portable].push_back(layer.program);
        }
      } catch (const Failure&) {  // The case itself reports it
      }
    }
    for (const auto& [portable, programs] : by_portability) compiler(portable).attempt(runtime::sources_of(programs));
  }

 private:
  static void run(const cases::Case& test) {
    if (!runtime::has_gpu()) GTEST_SKIP() << "there is no GPU";
    if (!suits_gpu(test)) GTEST_SKIP() << "this GPU has no wgmma";
    const runtime::ContextScope scope(device());
    RealGpu machine;
    cases::run_on(machine, device().target, test);
  }

  cases::Table table_ = cases::common_table(false);
};

const testing::Environment* const environment = testing::AddGlobalTestEnvironment(new Cases);

}  // namespace
}  // namespace moejit::gpu
