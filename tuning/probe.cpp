#include "tuning/probe.hpp"

#include <algorithm>

namespace moejit::tuning {
namespace {

constexpr int fill_threads = 256;
constexpr std::size_t most_fill_blocks = 8192;
constexpr int read_bytes_per_thread = 64;

unsigned fill_blocks(std::size_t threads) {
  return static_cast<unsigned>(
      std::clamp<std::size_t>(codegen::ceil_div<std::size_t>(threads, fill_threads), 1, most_fill_blocks));
}

}  // namespace

Probe::Probe(const runtime::Device& device, runtime::Compiler& compiler)
    : Probe(device, *runtime::cubins_of(compiler.attempt(std::array{probe_source()})).front()) {}

Probe::Probe(const runtime::Device& device, const runtime::Cubin& cubin)
    : fill_(device, cubin, "fill_normal", fill_threads),
      fill_bytes_(device, cubin, "fill_bytes", fill_threads),
      fill_scales_(device, cubin, "fill_scales", fill_threads),
      fill_packed_(device, cubin, "fill_packed", fill_threads),
      fill_codes_(device, cubin, "fill_codes", fill_threads),
      count_(device, cubin, "count_not_finite", 32),
      sink_(sizeof(int)) {
  for (int shape = 0; shape < read_shapes; ++shape) {
    readers_.emplace_back(device, cubin, "read_pieces",
                          static_cast<int>(largest_read_block >> shape) / read_bytes_per_thread);
    // Loads in flight take up L1, so the readers must not give it away to shared memory.
    runtime::check(runtime::driver().cuFuncSetAttribute(readers_.back().function(),
                                                        CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                                        CU_SHAREDMEM_CARVEOUT_DEFAULT),
                   "setting up the read kernel");
  }
}

void Probe::fill_normal(std::span<device::u16> data, DType dtype, std::uint64_t seed, double deviation,
                        const runtime::DeviceBuffer& column_offsets) const {
  fill_(fill_blocks(data.size()), stream_.get(), data.data(), static_cast<device::i64>(data.size()), dtype,
        device::u64{seed}, static_cast<float>(deviation), column_offsets.data<float>(),
        static_cast<int>(column_offsets.size() / sizeof(float)));
}

void Probe::fill_bytes(std::span<device::u8> data, DType dtype, std::uint64_t seed) const {
  fill_bytes_(fill_blocks(data.size()), stream_.get(), data.data(), static_cast<device::i64>(data.size()), dtype,
              device::u64{seed}, static_cast<float>(byte_deviation(dtype)));
}

void Probe::fill_scales(std::span<float> data, std::uint64_t seed, double mean) const {
  fill_scales_(fill_blocks(data.size()), stream_.get(), data.data(), static_cast<device::i64>(data.size()),
               device::u64{seed}, static_cast<float>(mean));
}

void Probe::fill_packed(std::span<device::u8> data, const Spec& spec, const codegen::Matrix& shape, std::uint64_t seed,
                        double mean_scale) const {
  const device::Packing packing = codegen::packing_of(spec);
  const std::size_t units = data.size() / packing.unit_bytes();
  fill_packed_(fill_blocks(units * 32), stream_.get(), data.data(), static_cast<device::i64>(units), packing,
               spec.scale_dtype, shape.halves, shape.columns, shape.depth, device::u64{seed},
               static_cast<float>(mean_scale));
}

void Probe::fill_codes(std::span<device::u8> data, WeightFormat format, std::uint64_t seed, unsigned base,
                       unsigned mask) const {
  const std::size_t words = codegen::ceil_div(data.size(), sizeof(device::u32));
  fill_codes_(fill_blocks(words), stream_.get(), data.data(), static_cast<device::i64>(words), format,
              device::u64{seed}, base, mask);
}

void Probe::count_not_finite(const device::u16* data, int rows, int width, DType dtype, int* counts) const {
  count_(static_cast<unsigned>(rows), stream_.get(), data, width, dtype, counts);
}

void Probe::read(const runtime::DeviceBuffer& memory, std::size_t offset, std::size_t bytes, int shape) const {
  const std::size_t block_bytes = largest_read_block >> shape;
  const std::size_t pieces = memory.size() / block_bytes;
  readers_.at(shape)(static_cast<unsigned>(codegen::ceil_div(bytes, block_bytes)), stream_.get(), memory.data(),
                     static_cast<device::u32>(offset / block_bytes % pieces), static_cast<device::u32>(pieces),
                     sink_.data<int>());
}

reference::Fetch Probe::fetch() const {
  return [this](void* to, const void* from, std::size_t bytes) { stream_.copy(to, from, bytes); };
}

}  // namespace moejit::tuning
