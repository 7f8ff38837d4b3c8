#pragma once

#include <functional>
#include <string_view>

namespace moejit {

/// Has the values of moejit_log_level.
enum class LogLevel : int { warning, info };

/// Receives one message at a time, without a line ending, possibly on a worker thread.
using Log = std::function<void(LogLevel, std::string_view)>;

inline void discard_log(LogLevel /*level*/, std::string_view /*message*/) {}

}  // namespace moejit
