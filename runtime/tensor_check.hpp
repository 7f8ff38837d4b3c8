// Checks described tensors one by one, and then that nothing written overlaps anything else.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "moejit/moejit.h"
#include "moejit/spec.hpp"
#include "templates/args.hpp"

namespace moejit::runtime {

/// Keeps every byte offset inside 63 bits.
inline constexpr std::int64_t max_row_stride = 1 << 28;

inline constexpr std::array floats = {DType::fp32, DType::bf16, DType::fp16};
inline constexpr std::array integers = {DType::int32, DType::int64};
inline constexpr std::array only_fp32 = {DType::fp32};
inline constexpr std::array only_int32 = {DType::int32};

[[nodiscard]] constexpr std::int64_t size_of(DType dtype) {
  if (dtype == DType::bf16 || dtype == DType::fp16) return 2;
  if (dtype == DType::fp32 || dtype == DType::int32) return 4;
  return dtype == DType::int64 ? 8 : 1;
}

/// What the kernels need of one tensor. Its last axis is always without gaps.
struct Wanted {
  std::string_view name;
  std::span<const std::int64_t> shape{};
  std::span<const DType> dtypes;
  bool contiguous = false;  ///< Otherwise its rows may be any one distance apart
  bool vectorized = false;  ///< It starts at a multiple of 16 bytes, as does every row unless it is contiguous
  bool written = false;
};

class TensorCheck {
 public:
  explicit TensorCheck(int device) : device_(device) {}

  /// The tensor as rows of its last axis.
  device::Table admit(const moejit_tensor& tensor, const Wanted& wanted);
  void admit_workspace(void* workspace, std::size_t bytes, std::size_t needed, int tokens);
  void check_overlaps() const;

 private:
  /// From a tensor's first byte to just past its last.
  struct Extent {
    std::string_view name;
    std::uintptr_t begin;
    std::uintptr_t end;
    bool written;
  };

  void add_extent(std::string_view name, const void* data, std::size_t bytes, bool written);

  int device_;
  std::array<Extent, sizeof(moejit_args) / sizeof(moejit_tensor) + 1> extents_;
  std::size_t extent_count_ = 0;
};

/// Empty for a rank that a tensor cannot have.
[[nodiscard]] std::span<const std::int64_t> shape_of(const moejit_tensor& tensor);

[[nodiscard]] bool is_same_view(const moejit_tensor& a, const moejit_tensor& b);

[[nodiscard]] inline bool is_given(const moejit_tensor& tensor) { return tensor.rank != 0 || tensor.data != nullptr; }

/// Returns `value`, or throws a Failure that names it and both limits.
int within(std::string_view what, std::int64_t value, std::int64_t least, std::int64_t most);

[[noreturn]] void refuse_unused(std::string_view name, std::string_view only_with);

/// Whether the tensor is needed. One that would be ignored is refused, since its caller expects other arithmetic.
inline bool expect(bool needed, const moejit_tensor& tensor, std::string_view name, std::string_view only_with) {
  if (!needed && is_given(tensor)) refuse_unused(name, only_with);
  return needed;
}

}  // namespace moejit::runtime
