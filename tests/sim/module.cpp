#include "tests/sim/module.hpp"

#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace moejit::sim {
namespace {

namespace fs = std::filesystem;

std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
  return word + "'";
}

std::string output_of(const std::string& command) {
  FILE* pipe = popen((command + " 2>&1").c_str(), "re");
  if (pipe == nullptr) throw Failure(Fault::io, "cannot start {}", command);
  std::string output;
  std::array<char, 4096> piece{};
  while (const std::size_t bytes = std::fread(piece.data(), 1, piece.size(), pipe)) output.append(piece.data(), bytes);
  if (pclose(pipe) != 0) throw Failure(Fault::compile, "{} failed:\n{}", command, output);
  return output;
}

/// The thread sanitizer's instrumentation calls a hook before every load and store. Its run-time library is left out,
/// and `--wrap` sends those calls to the simulator.
std::string compile_command() {
  const fs::path root = MOEJIT_SOURCE_DIR;
  std::string command = fmt::format(
      "{} -std=c++20 -O0 -g1 -w -pipe -fPIC -shared -nostdlib -fno-exceptions -fno-strict-aliasing -fsanitize=thread "
      "--param=tsan-instrument-func-entry-exit=0 -fno-plt -Wl,-Bsymbolic -I{} -I{} -I{} -include builtins.hpp",
      shell_word(MOEJIT_HOST_COMPILER), shell_word((root / "tests/sim/host").string()),
      shell_word((root / "templates").string()), shell_word((root / "include").string()));
  for (const char* hook : {"init", "func_entry", "func_exit"}) command += fmt::format(" -Wl,--wrap=__tsan_{}", hook);
  for (const char* size : {"1", "2", "4", "8", "16", "_range"}) {
    command += fmt::format(" -Wl,--wrap=__tsan_read{0},--wrap=__tsan_write{0}", size);
  }
  return command;
}

/// Of every file that a kernel can include. Reading them once is far quicker than preprocessing each kernel.
std::size_t hash_of_headers() {
  std::size_t sum = 0;
  for (const char* folder : {"tests/sim/host", "templates", "include"}) {
    for (const fs::directory_entry& file : fs::recursive_directory_iterator(fs::path(MOEJIT_SOURCE_DIR) / folder)) {
      if (!file.is_regular_file()) continue;
      std::ostringstream text;
      text << file.path() << std::ifstream(file.path()).rdbuf();
      sum += std::hash<std::string>{}(text.str());
    }
  }
  return sum;
}

std::string build(const codegen::KernelSource& source) {
  static const std::size_t headers = hash_of_headers();
  const fs::path folder = MOEJIT_SIM_KERNEL_DIR;
  const std::size_t key = headers + std::hash<std::string>{}(compile_command() + source.text);
  std::string path = (folder / fmt::format("{:016x}.so", key)).string();
  if (fs::exists(path)) return path;

  fs::create_directories(folder);
  const std::string scratch = (folder / std::to_string(gettid())).string();
  std::ofstream(scratch + ".cpp") << source.text;
  output_of(fmt::format("{} -x c++ - <{} -o {}", compile_command(), shell_word(scratch + ".cpp"), shell_word(scratch)));
  fs::rename(scratch, path);
  fs::remove(scratch + ".cpp");
  return path;
}

}  // namespace

Module::Module(codegen::KernelSource source) : source_(std::move(source)), path_(build(source_)) {
  void* library = dlopen(path_.c_str(), RTLD_NOW);
  if (library != nullptr) entry_ = dlsym(library, source_.name.c_str());
  if (entry_ == nullptr) throw Failure(Fault::compile, "cannot load {}: {}", source_.name, dlerror());
  const link_map* loaded = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&loaded));
  // The linker puts code and constants before the dynamic section.
  start_ = loaded->l_addr;
  bytes_ = reinterpret_cast<std::uintptr_t>(loaded->l_ld) - start_;
}

std::string Module::stack_trace() const {
  std::array<void*, 48> frames{};
  const int depth = backtrace(frames.data(), frames.size());
  std::string calls;
  for (const void* frame : std::span(frames.data(), depth)) {
    if (holds(frame)) calls += fmt::format(" {:x}", reinterpret_cast<std::uintptr_t>(frame) - start_ - 1);
  }
  return calls.empty() ? ""
                       : output_of(fmt::format("addr2line -s -e {}{} | sed 's/^/    /'", shell_word(path_), calls));
}

}  // namespace moejit::sim
