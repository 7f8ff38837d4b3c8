#include "runtime/tensor_check.hpp"

#include <algorithm>
#include <vector>

#include "codegen/launch.hpp"
#include "codegen/names.hpp"

namespace moejit::runtime {
namespace {

constexpr std::int64_t vector_bytes = 16;

void check_dtype(const moejit_tensor& tensor, const Wanted& wanted) {
  const auto dtype = static_cast<DType>(tensor.dtype);
  if (std::ranges::find(wanted.dtypes, dtype) != wanted.dtypes.end()) return;
  std::vector<std::string_view> choices;
  for (const DType choice : wanted.dtypes) choices.push_back(codegen::name_of(choice));
  throw Failure(Fault::invalid_argument, "{} has dtype {}; it must be {}", wanted.name,
                codegen::is_known(dtype) ? std::string(codegen::name_of(dtype)) : std::to_string(tensor.dtype),
                fmt::join(choices, " or "));
}

void check_shape(const moejit_tensor& tensor, const Wanted& wanted) {
  if (std::ranges::equal(shape_of(tensor), wanted.shape)) return;
  if (tensor.rank == 0) {
    throw Failure(Fault::invalid_argument, "{} is missing (its rank is 0); this spec needs it, with shape [{}]",
                  wanted.name, fmt::join(wanted.shape, ", "));
  }
  throw Failure(Fault::invalid_argument, "{} has rank {} and shape [{}]; its shape must be [{}]", wanted.name,
                tensor.rank, fmt::join(shape_of(tensor), ", "), fmt::join(wanted.shape, ", "));
}

struct RowLayout {
  std::int64_t rows;
  std::int64_t stride;
};

/// The stride of an axis of size 1 is never used, and frameworks leave anything in it.
RowLayout check_strides(const moejit_tensor& tensor, const Wanted& wanted) {
  const auto refuse = [&](std::string_view rule) {
    return Failure(Fault::invalid_argument, "{} has shape [{}] and strides [{}]; {}", wanted.name,
                   fmt::join(wanted.shape, ", "), fmt::join(std::span(tensor.strides, tensor.rank), ", "), rule);
  };
  const std::int64_t width = wanted.shape.back();
  if (width > 1 && tensor.strides[tensor.rank - 1] != 1)
    throw refuse("its last stride must be 1, so pass a contiguous copy");
  RowLayout layout{.rows = 1, .stride = width};
  for (int axis = tensor.rank - 2; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    const std::int64_t stride = tensor.strides[axis];
    if (layout.rows == 1 && !wanted.contiguous) {
      if (stride < width || stride > max_row_stride) {
        throw refuse(fmt::format("its row stride must be from {} to {}", width, max_row_stride));
      }
      layout.stride = stride;
    } else if (stride != layout.rows * layout.stride) {
      throw refuse(fmt::format("the stride of axis {} must be {}", axis, layout.rows * layout.stride));
    }
    layout.rows *= tensor.shape[axis];
  }
  const std::int64_t unit = vector_bytes / size_of(static_cast<DType>(tensor.dtype));
  if (wanted.vectorized && !wanted.contiguous && layout.stride % unit != 0) {
    throw refuse(fmt::format("its row stride must be a multiple of {}, so that rows are 16-byte aligned", unit));
  }
  return layout;
}

void check_address(std::string_view name, const void* data, std::uintptr_t alignment) {
  if (data == nullptr) throw Failure(Fault::invalid_argument, "{} is a null pointer; give its GPU address", name);
  if (reinterpret_cast<std::uintptr_t>(data) % alignment != 0) {
    throw Failure(Fault::invalid_argument, "{} starts at {}; it must be {}-byte aligned", name, data, alignment);
  }
}

}  // namespace

std::span<const std::int64_t> shape_of(const moejit_tensor& tensor) {
  return std::span(tensor.shape).first(tensor.rank > 0 && tensor.rank <= MOEJIT_MAX_RANK ? tensor.rank : 0);
}

bool is_same_view(const moejit_tensor& a, const moejit_tensor& b) {
  const std::span shape = shape_of(a);
  bool same = a.data == b.data && a.dtype == b.dtype && a.device == b.device && std::ranges::equal(shape, shape_of(b));
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    same &= shape[axis] == 1 || a.strides[axis] == b.strides[axis];
  return same;
}

int within(std::string_view what, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value >= least && value <= most) return static_cast<int>(value);
  throw Failure(Fault::invalid_argument, "{} is {}; it must be from {} to {}", what, value, least, most);
}

void refuse_unused(std::string_view name, std::string_view only_with) {
  throw Failure(Fault::invalid_argument, "{} is given, but is used only with {}; leave it out", name, only_with);
}

device::Table TensorCheck::admit(const moejit_tensor& tensor, const Wanted& wanted) {
  check_shape(tensor, wanted);
  check_dtype(tensor, wanted);
  if (std::ranges::find(wanted.shape, 0) != wanted.shape.end()) return {};
  if (tensor.device != device_) {
    throw Failure(Fault::invalid_argument,
                  "{} is on device {}, but the plan is for GPU {}; move it, or make a plan there", wanted.name,
                  tensor.device, device_);
  }
  const RowLayout layout = check_strides(tensor, wanted);
  const std::int64_t element_bytes = size_of(static_cast<DType>(tensor.dtype));
  check_address(wanted.name, tensor.data, wanted.vectorized ? vector_bytes : element_bytes);
  add_extent(wanted.name, tensor.data, ((layout.rows - 1) * layout.stride + wanted.shape.back()) * element_bytes,
             wanted.written);
  return {.data = tensor.data, .stride = layout.stride, .type = static_cast<device::Type>(tensor.dtype)};
}

void TensorCheck::admit_workspace(void* workspace, std::size_t bytes, std::size_t needed, int tokens) {
  if (bytes < needed) {
    throw Failure(Fault::invalid_argument, "workspace_bytes is {}; {} tokens need at least {}", bytes, tokens, needed);
  }
  check_address("workspace", workspace, codegen::workspace_alignment);
  add_extent("workspace", workspace, needed, true);
}

void TensorCheck::add_extent(std::string_view name, const void* data, std::size_t bytes, bool written) {
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  extents_.at(extent_count_++) = {.name = name, .begin = begin, .end = begin + bytes, .written = written};
}

void TensorCheck::check_overlaps() const {
  const auto extents = std::span(extents_).first(extent_count_);
  for (const Extent& target : extents) {
    if (!target.written) continue;
    for (const Extent& other : extents) {
      const std::uintptr_t begin = std::max(target.begin, other.begin);
      const std::uintptr_t end = std::min(target.end, other.end);
      if (&other == &target || begin >= end) continue;
      throw Failure(Fault::invalid_argument,
                    "{} is written, and overlaps {} by {} bytes at {:#x}; give it memory of its own (only the residual "
                    "may be exactly the output)",
                    target.name, other.name, end - begin, begin);
    }
  }
}

}  // namespace moejit::runtime
