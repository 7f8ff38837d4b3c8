#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "python/binding/call.hpp"

namespace moejit::binding {
namespace {

/// The stable ABI's own number for a dtype.
std::int32_t code_of(ScalarType dtype) {
  return torch::stable::detail::to<std::int32_t>(torch::stable::detail::from(dtype));
}

/// By its number, since `scalar_type` calls PyTorch once for each dtype that it rules out.
std::optional<DType> translate_dtype(const TorchTensor& tensor) {
  static const std::pair<std::int32_t, DType> known[] = {
      {code_of(ScalarType::BFloat16), DType::bf16},        {code_of(ScalarType::Half), DType::fp16},
      {code_of(ScalarType::Float), DType::fp32},           {code_of(ScalarType::Int), DType::int32},
      {code_of(ScalarType::UInt32), DType::int32},         {code_of(ScalarType::Long), DType::int64},
      {code_of(ScalarType::Float8_e4m3fn), DType::e4m3},   {code_of(ScalarType::Char), DType::int8},
      {code_of(ScalarType::Byte), DType::uint8},           {code_of(ScalarType::Bool), DType::uint8},
      {code_of(ScalarType::Float8_e8m0fnu), DType::uint8}, {code_of(ScalarType::Float4_e2m1fn_x2), DType::uint8}};
  std::int32_t given = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &given));
  for (const auto& [code, dtype] : known) {
    if (code == given) return dtype;
  }
  return std::nullopt;
}

Tensor contiguous_like(const Tensor& tensor, std::span<const std::int64_t> shape) {
  return moejit_contiguous(tensor.data, tensor.dtype, tensor.device, static_cast<int>(shape.size()), shape.data());
}

std::int64_t element_count(std::span<const std::int64_t> shape) {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
}

/// Whether each axis of `coarse` is a run of the axes of `fine`. Both are contiguous.
bool merges_axes(const Tensor& fine, const Tensor& coarse) {
  for (int axis = 0; axis < coarse.rank; ++axis) {
    if (coarse.shape[axis] > 1 && std::count(fine.strides, fine.strides + fine.rank, coarse.strides[axis]) == 0)
      return false;
  }
  return true;
}

/// These are not linked, so that the ops can be loaded and traced with a PyTorch that has no CUDA.
template <class... Parameters>
auto cuda_shim(const char* name) {
  void* function = dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), name);
  require(function != nullptr, "this PyTorch has no {}; install one that is built for CUDA", name);
  return reinterpret_cast<AOTITorchError (*)(Parameters...)>(function);
}

}  // namespace

std::int32_t narrow(std::int64_t value) {
  require(std::in_range<std::int32_t>(value), "a size or count is {}; it must fit in 32 bits", value);
  return static_cast<std::int32_t>(value);
}

Tensor describe(const TorchTensor& tensor) {
  const auto sizes = tensor.sizes();
  const std::span shape(sizes.data(), sizes.size());
  const std::optional<DType> dtype = translate_dtype(tensor);
  if (!dtype) {
    throw Failure(Fault::invalid_argument, "a tensor of shape {} has dtype {}, which no op of moejit takes; convert it",
                  shape, toString(tensor.scalar_type()));
  }
  require(sizes.size() <= MOEJIT_MAX_RANK, "a tensor has shape {}; no op of moejit takes more than 4 axes", shape);
  require(tensor.is_cuda(), "a tensor of shape {} is not on a GPU; moejit runs only on CUDA tensors", shape);
  Tensor result{.data = tensor.data_ptr(),
                .dtype = static_cast<std::int32_t>(*dtype),
                .device = tensor.get_device_index(),
                .rank = std::max(static_cast<int>(sizes.size()), 1),
                .shape = {1},
                .strides = {1}};
  std::ranges::copy(sizes, result.shape);
  std::ranges::copy(tensor.strides(), result.strides);
  return result;
}

Tensor describe(const MaybeTensor& tensor) { return tensor ? describe(*tensor) : Tensor{}; }

std::span<const std::int64_t> shape_of(const Tensor& tensor) { return std::span(tensor.shape).first(tensor.rank); }

std::int32_t axis_size(std::string_view name, const Tensor& tensor, int rank, int axis) {
  require(tensor.rank == rank, "{} has shape {}; it must have {} axes", name, shape_of(tensor), rank);
  return narrow(tensor.shape[axis]);
}

Tensor viewed(const Tensor& tensor, std::initializer_list<std::int64_t> shape) {
  const Tensor dense = contiguous_like(tensor, shape_of(tensor));
  const Tensor view = contiguous_like(tensor, shape);
  bool possible = is_given(tensor) && element_count(shape) == element_count(shape_of(tensor)) &&
                  (merges_axes(dense, view) || merges_axes(view, dense));
  for (int axis = 0; axis < tensor.rank; ++axis) {
    possible &= tensor.shape[axis] == 1 || tensor.strides[axis] == dense.strides[axis];
  }
  return possible ? view : tensor;
}

Tensor first_rows(Tensor tensor, std::int64_t rows) {
  tensor.shape[0] = std::min(tensor.shape[0], rows);
  return tensor;
}

TorchTensor allocate(int device, std::span<const std::int64_t> shape, ScalarType dtype) {
  const Tensor dense = contiguous_like({}, shape);
  AtenTensorHandle handle = nullptr;
  // This is several times quicker than torch::stable::empty, which finds its op by name.
  const AOTITorchError error = aoti_torch_empty_strided(dense.rank, dense.shape, dense.strides, code_of(dtype),
                                                        aoti_torch_device_type_cuda(), device, &handle);
  require(error == AOTI_TORCH_SUCCESS, "CUDA out of memory: PyTorch could not allocate {} {} on GPU {}",
          toString(dtype), shape, device);
  return TorchTensor(handle);
}

Workspace allocate_workspace(int device, std::size_t bytes) {
  static const auto take = cuda_shim<std::uint64_t, void**>("aoti_torch_cuda_caching_allocator_raw_alloc");
  static const auto give_back = cuda_shim<void*>("aoti_torch_cuda_caching_allocator_raw_delete");
  void* memory = nullptr;
  if (bytes > 0) {
    // The allocator serves the current GPU, and asking which that is costs less than a guard.
    std::optional<torch::stable::accelerator::DeviceGuard> guard;
    if (torch::stable::accelerator::getCurrentDeviceIndex() != device) guard.emplace(device);
    require(take(bytes, &memory) == AOTI_TORCH_SUCCESS,
            "CUDA out of memory: PyTorch could not allocate a workspace of {} bytes on GPU {}", bytes, device);
  }
  return {memory, give_back};
}

CUstream_st* current_stream(int device) {
  static const auto get_stream = cuda_shim<std::int32_t, void**>("aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(device, &stream));
  return static_cast<CUstream_st*>(stream);
}

MaybeTensor spread_scales(std::string_view name, const MaybeTensor& scales, std::int64_t experts, std::int64_t width,
                          bool by_expert) {
  if (!scales) return scales;
  const Tensor given = describe(*scales);
  const std::int64_t count = scales->numel();
  const bool whole = count == experts * width && (given.rank == 1 || given.shape[0] == experts);
  if (whole && scales->scalar_type() == ScalarType::Float && scales->is_contiguous()) return scales;
  const std::int64_t shorter = by_expert ? experts : width;
  require(whole || (count == shorter && given.shape[by_expert ? 0 : given.rank - 1] == shorter),
          "{} has shape {}; it must be [{}, {}], or [{}, {}]", name, shape_of(given), experts, width,
          by_expert ? experts : 1, by_expert ? 1 : width);
  const std::array<std::int64_t, 2> shape = {whole || by_expert ? experts : 1, whole || !by_expert ? width : 1};
  TorchTensor result = allocate(given.device, {experts, width}, ScalarType::Float);
  torch::stable::copy_(result, torch::stable::reshape(*scales, {shape.data(), shape.size()}));
  return result;
}

}  // namespace moejit::binding
