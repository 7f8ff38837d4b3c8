// A stream of its own, and the small kernels that checking and timing need.
#pragma once

#include <cstdint>
#include <span>

#include "codegen/spec.hpp"
#include "reference/layer.hpp"
#include "runtime/compiler.hpp"
#include "runtime/kernel.hpp"
#include "runtime/resources.hpp"

namespace moejit::tuning {

/// The text of probe_kernels.hpp.
[[nodiscard]] runtime::Source probe_source();

/// Made, used and destroyed while the device's context is current. Kernels are queued, not waited for.
class Probe {
 public:
  Probe(const runtime::Device& device, runtime::Compiler& compiler);

  /// Normal values with mean 0, to which `column_offsets`, if given, adds one float for each column.
  void fill_normal(std::span<device::u16> data, DType dtype, std::uint64_t seed, double deviation,
                   const runtime::DeviceBuffer& column_offsets = runtime::DeviceBuffer()) const;
  /// Normal e4m3 or int8 values with mean 0 and `byte_deviation`, which seldom saturate.
  void fill_bytes(std::span<device::u8> data, DType dtype, std::uint64_t seed) const;
  [[nodiscard]] static constexpr double byte_deviation(DType dtype) { return dtype == DType::int8 ? 32 : 100; }
  /// Spread evenly from 0.5 to 1.5 times the mean.
  void fill_scales(std::span<float> data, std::uint64_t seed, double mean) const;
  /// Fills whole packed matrices, which must be zeros, with codes, zero points and scales spread as above.
  void fill_packed(std::span<device::u8> data, const Spec& spec, const codegen::Matrix& shape, std::uint64_t seed,
                   double mean_scale) const;
  /// Fills whole 32-bit words with unsigned codes. Each byte keeps only the bits of `mask`, and has `base` added.
  void fill_codes(std::span<device::u8> data, WeightFormat format, std::uint64_t seed, unsigned base = 0,
                  unsigned mask = 0xFF) const;
  /// Writes how many NaNs and infinities each of these contiguous rows has.
  void count_not_finite(const device::u16* data, int rows, int width, DType dtype, int* counts) const;
  /// Reads `bytes` of `memory` from `offset` on, going round to its start, in blocks of 64 bytes a thread.
  void read(const runtime::DeviceBuffer& memory, std::size_t offset, std::size_t bytes, int shape) const;

  static constexpr int read_shapes = 3;  ///< Blocks of 16, 8 and 4 KB
  static constexpr std::size_t largest_read_block = 16384;

  [[nodiscard]] const runtime::Stream& stream() const { return stream_; }
  [[nodiscard]] reference::Fetch fetch() const;

 private:
  Probe(const runtime::Device& device, const runtime::Cubin& cubin);

  runtime::Stream stream_;
  runtime::Kernel fill_;
  runtime::Kernel fill_bytes_;
  runtime::Kernel fill_scales_;
  runtime::Kernel fill_packed_;
  runtime::Kernel fill_codes_;
  runtime::Kernel count_;
  std::vector<runtime::Kernel> readers_;
  runtime::DeviceBuffer sink_;
};

}  // namespace moejit::tuning
