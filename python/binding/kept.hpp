#pragma once

#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "moejit/moejit.hpp"

namespace moejit::binding {

/// Values that are slow to make, for any number of threads. Making one holds up only others that need to make one.
template <class Key, class Value>
class Kept {
 public:
  /// The first entry from `key` on, if `serves` accepts its key. Else `make` returns the key and value of a new one.
  const Value& get(const Key& key, auto serves, auto make) {
    const auto find = [&]() -> const Value* {
      const std::shared_lock reading(entries_mutex_);
      const auto entry = entries_.lower_bound(key);
      return entry != entries_.end() && serves(entry->first) ? &entry->second : nullptr;
    };
    if (const Value* value = find()) return *value;
    const std::scoped_lock making(making_mutex_);
    if (const Value* value = find()) return *value;
    auto entry = make();
    const std::scoped_lock writing(entries_mutex_);
    return entries_.emplace(std::move(entry)).first->second;
  }

  const Value& get(const Key& key, auto make) {
    return get(
        key, [&](const Key& found) { return found == key; }, [&] { return std::pair(key, make()); });
  }

 private:
  std::mutex making_mutex_;
  std::shared_mutex entries_mutex_;
  // Never destroyed: at exit the CUDA context may be gone, or another thread may still be in a call.
  std::map<Key, Value>& entries_ = *new std::map<Key, Value>;
};

/// A Spec on one GPU, and one more number that tells things of that Spec apart.
struct SpecKey {
  SpecKey(const Spec& spec, int gpu, int number)
      : fields(std::bit_cast<decltype(fields)>(detail::convert_spec(moejit_default_spec(), spec))),
        device(gpu),
        variant(number) {}

  friend auto operator<=>(const SpecKey&, const SpecKey&) = default;

  std::array<std::int32_t, sizeof(moejit_spec) / sizeof(std::int32_t)> fields;
  int device;
  int variant;
};

}  // namespace moejit::binding
