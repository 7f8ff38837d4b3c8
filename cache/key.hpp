#pragma once

#include <span>
#include <string>
#include <string_view>

namespace moejit::cache {

/// A 128-bit hash as 32 hexadecimal digits. Moving a boundary between two parts changes it.
[[nodiscard]] std::string digest(std::span<const std::string_view> parts);

template <class... Texts>
[[nodiscard]] std::string digest_of(const Texts&... parts) {
  const std::string_view views[] = {parts...};
  return digest(views);
}

}  // namespace moejit::cache
