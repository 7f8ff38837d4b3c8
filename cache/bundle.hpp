// Many files as one: a tar archive under gzip, whose first member gives the format and a checksum of all the others.
// The CMake target is moejit_bundle. Every failure is a std::runtime_error that gives the reason but no file name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace moejit::cache {

/// Twice what a full cache holds by default.
inline constexpr std::uint64_t max_bundle_bytes = 2'000'000'000;
inline constexpr std::size_t max_bundle_files = 200'000;

/// Contents by name.
using Files = std::map<std::string, std::string>;

/// For a message: a member's name may hold any bytes, which must not reach a terminal.
[[nodiscard]] std::string quoted_name(std::string_view name);

/// Equal files give equal bytes: no time, owner or path of this machine is in them.
[[nodiscard]] std::string pack_bundle(const Files& files);

/// True also for one of another format, or that is damaged further on.
[[nodiscard]] bool starts_as_bundle(const std::filesystem::path& path);

/// Sees each file as soon as it is read, and throws to refuse the bundle. A name may be any text.
using CheckFile = std::function<void(const std::string& name, std::string_view bytes)>;

/// Returns only if the whole bundle is as it was packed. It writes nothing.
[[nodiscard]] Files read_bundle(const std::filesystem::path& path, const CheckFile& check);

}  // namespace moejit::cache
