// What all exported functions share: copying the caller's structs, and turning any exception into a status.
#pragma once

#include <cstddef>
#include <cstring>
#include <new>

#include "codegen/error.hpp"
#include "codegen/spec.hpp"
#include "moejit/moejit.hpp"
#include "runtime/device.hpp"
#include "runtime/settings.hpp"
#include "runtime/spec_text.hpp"
#include "tuning/choose.hpp"

namespace moejit::api {

// Where each struct ended in the first release. These stay as they are when fields are added.
inline constexpr std::size_t oldest_spec = offsetof(moejit_spec, smoothing) + sizeof(std::int32_t);
inline constexpr std::size_t oldest_options = offsetof(moejit_options, log_user) + sizeof(void*);
inline constexpr std::size_t oldest_args = offsetof(moejit_args, input_order) + sizeof(moejit_tensor);

inline thread_local std::string last_error;

inline moejit_status fail(moejit_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";  // Fits without allocating
  }
  return status;
}

template <class Body>
moejit_status guarded(Body body) noexcept {
  try {
    body();
    return MOEJIT_OK;
  } catch (const Failure& failure) {
    return fail(static_cast<moejit_status>(failure.fault()), failure.what());
  } catch (const std::exception& error) {
    return fail(MOEJIT_INTERNAL_ERROR, error.what());
  } catch (...) {
    return fail(MOEJIT_INTERNAL_ERROR, "an exception of an unknown type");
  }
}

template <class T>
T* not_null(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw Failure(Fault::invalid_argument, "{} is a null pointer", name);
  return pointer;
}

template <class Struct>
std::size_t size_of(const Struct* given, std::string_view name, std::size_t oldest) {
  const std::size_t size = not_null(given, name)->struct_size;
  if (size >= oldest && size <= sizeof(Struct)) return size;
  throw Failure(Fault::invalid_argument,
                "{0}.struct_size is {1}, and moejit {2} takes {3} to {4}; start from moejit_default_{0}(), and use a "
                "library no older than the header",
                name, size, moejit_version(), oldest, sizeof(Struct));
}

/// Fields that the caller's header did not have keep their defaults.
template <class Struct>
Struct read(const Struct* given, Struct defaults, std::string_view name, std::size_t oldest) {
  const std::size_t size = size_of(given, name, oldest);
  std::memcpy(&defaults, given, size);
  return defaults;
}

inline bool flag(std::string_view name, int value, bool from_environment) {
  if (value == MOEJIT_FROM_ENVIRONMENT) return from_environment;
  if (value == 0 || value == 1) return value == 1;
  throw Failure(Fault::invalid_argument, "{} is {}; use 0, 1 or MOEJIT_FROM_ENVIRONMENT", name, value);
}

inline runtime::Settings settings_of(const moejit_options& options) {
  runtime::Settings settings = runtime::settings_from_environment();
  settings.tune = flag("tune", options.tune, settings.tune);
  settings.no_compile = flag("no_compile", options.no_compile, settings.no_compile);
  if (!(options.tune_seconds >= 0 && options.tune_seconds <= tuning::max_budget_seconds)) {
    throw Failure(Fault::invalid_argument, "tune_seconds is {}; it must be from 0 to {}", options.tune_seconds,
                  tuning::max_budget_seconds);
  }
  if (options.tune_seconds > 0) settings.tune_seconds = options.tune_seconds;
  if (options.cache_dir != nullptr) settings.set_cache_dir(options.cache_dir);
  if (options.cache_path != nullptr) settings.set_cache_path(options.cache_path);
  if (options.cache_limit > 0) settings.cache.limit = options.cache_limit;
  if (options.nvrtc != nullptr) settings.nvrtc = options.nvrtc;
  if (options.log != nullptr) {
    settings.log = [log = options.log, user = options.log_user](LogLevel level, std::string_view message) {
      log(user, static_cast<moejit_log_level>(level), std::string(message).c_str());
    };
  }
  return settings;
}

/// Check the spec before opening the device, so that a bad one gets the same error with and without a GPU.
struct Request {
  Request(const moejit_spec* c_spec, const moejit_options* c_options)
      : spec(detail::convert_spec(Spec{}, read(c_spec, moejit_default_spec(), "spec", oldest_spec))),
        options(c_options == nullptr ? moejit_default_options()
                                     : read(c_options, moejit_default_options(), "options", oldest_options)),
        settings(settings_of(options)) {}

  [[nodiscard]] runtime::Device open_device() const {
    return runtime::open_device(options.device, options.portable != 0);
  }

  Spec spec;
  moejit_options options;
  runtime::Settings settings;
};

}  // namespace moejit::api
