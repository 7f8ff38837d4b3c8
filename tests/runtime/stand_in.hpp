// A library that answers as both libcuda.so.1 and NVRTC, and keeps count of what it is asked. It runs no kernels.
// A test program links it, so that dlopen finds it already loaded.
#pragma once

#include <cuda.h>

#include <array>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

struct CUctx_st {
  int gpu;
  unsigned multiprocessors;
};

namespace moejit::stand_in {

struct Launch {
  CUcontext context;
  CUstream stream;
  bool dependent;
};

struct State {
  // What it pretends to be. Its two GPUs have no free memory.
  int driver_version = 13000;
  int nvrtc_version = 13000;
  int sm = 90;
  std::vector<int> architectures = {80, 86, 89, 90, 120};
  std::function<void()> while_compiling = [] {};
  bool capturing = false;  ///< Some stream is being captured in the global mode
  bool allocates = false;  ///< It has streams, and host memory serves as the GPU's

  // What happened.
  bool capture_spoiled = false;
  int compiles = 0;
  std::vector<std::string> last_options;
  std::vector<std::string> loaded_images;
  int live_modules = 0;
  int live_allocations = 0;
  int primary_references = 0;
  int tensor_maps = 0;
  int launches = 0;
  unsigned long long blocks = 0;
  Launch last_launch{};
};

/// Only while no other thread is in the library.
State& state();
/// For Settings::nvrtc.
std::string library_path();

}  // namespace moejit::stand_in

#pragma GCC visibility pop
