// Runs the real program.
#pragma once

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "tests/cache/disk.hpp"
#include "tests/runtime/stand_in.hpp"

namespace moejit {

using nlohmann::json;
using testing::HasSubstr;

inline const std::string small_layer = "--experts 8 --top-k 2 --hidden 128 --intermediate 128";

class Cli : public testing::Test {
 protected:
  struct Result {
    int status;
    std::string out;
    std::string err;
  };

  /// In a folder of its own, with only these `variables` and the stand-in's NVRTC, which takes no time.
  Result run(const std::string& arguments) {
    const std::string command =
        fmt::format("cd '{}' && env -i LD_LIBRARY_PATH=\"$LD_LIBRARY_PATH\" MOEJIT_NVRTC='{}' {} '{}' >out 2>err {}",
                    folder.path().string(), stand_in::library_path(), variables, MOEJIT_PROGRAM, arguments);
    const int status = std::system(command.c_str());
    return {WEXITSTATUS(status), contents_of(folder.path() / "out"), contents_of(folder.path() / "err")};
  }

  json report(const std::string& arguments) {
    const Result result = run(arguments + " --json");
    EXPECT_EQ(result.status, 0) << arguments << ": " << result.err;
    return json::parse(result.out);
  }

  ScratchFolder folder;
  std::string variables;
};

}  // namespace moejit
