#pragma once

#include <gmock/gmock.h>

#include <future>
#include <map>

#include "codegen/source.hpp"
#include "runtime/nvrtc.hpp"

namespace moejit {

/// By a label for the messages.
using LabelledKernels = std::map<std::string, codegen::KernelSource>;

inline void expect_clean_compiles(const LabelledKernels& kernels, const codegen::Target& target) {
  const runtime::Settings settings = runtime::settings_from_environment();
  if (target.sm >= 100 && runtime::Nvrtc(settings, {}).version() < 12080) {
    GTEST_SKIP() << target.arch() << " needs NVRTC 12.8";
  }
  const runtime::Nvrtc nvrtc(settings, target);
  const std::vector<std::string> options = codegen::compile_options(target);
  std::map<std::string, std::future<runtime::Cubin>> cubins;
  for (const auto& [label, kernel] : kernels) {
    cubins[label] = std::async(std::launch::async, &runtime::Nvrtc::compile, &nvrtc,
                               runtime::Source{kernel.name, kernel.text}, std::span(options));
  }
  for (auto& [label, cubin] : cubins) {
    using testing::HasSubstr;
    EXPECT_THAT(cubin.get().log,
                testing::AllOf(HasSubstr(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"),
                               testing::Not(HasSubstr("Potential Performance Loss"))))
        << label;
  }
}

}  // namespace moejit
