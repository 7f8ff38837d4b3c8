#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace moejit {

/// Has the values of moejit_status.
enum class Fault : int { invalid_argument = 1, unsupported, no_driver, no_compiler, compile, cuda, io, internal };

/// The one exception that the library's insides throw. Its message gives the value, the limit and the remedy.
class Failure : public std::runtime_error {
 public:
  template <class... Values>
  Failure(Fault fault, fmt::format_string<Values...> message, Values&&... values)
      : std::runtime_error(fmt::format(message, std::forward<Values>(values)...)), fault_(fault) {}

  [[nodiscard]] Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

}  // namespace moejit
