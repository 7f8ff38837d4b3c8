#pragma once

#include <dlfcn.h>

// The name after the CUDA headers' renaming macros: "cuMemAlloc_v2" for cuMemAlloc.
#define MOEJIT_SYMBOL_NAME(name) MOEJIT_QUOTED(name)
#define MOEJIT_QUOTED(name) #name

namespace moejit::runtime {

/// Null, with the reason in dlerror(), if it cannot be opened. It is never closed: both NVIDIA libraries keep threads
/// and exit handlers.
[[nodiscard]] inline void* open_library(const char* file) { return ::dlopen(file, RTLD_NOW | RTLD_LOCAL); }

template <class Function>
bool resolve(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(::dlsym(library, name));
  return function != nullptr;
}

}  // namespace moejit::runtime
