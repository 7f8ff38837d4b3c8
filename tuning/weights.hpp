// Random expert weights of any format, with their scales, in several copies that together are far larger than L2.
#pragma once

#include "tuning/probe.hpp"

namespace moejit::tuning {

/// A row times standard normal values has a deviation of about 1, whatever the format.
class RandomWeights {
 public:
  /// Makes fewer copies where memory is short, and throws a Failure if not even one fits.
  RandomWeights(const Probe& probe, const Spec& spec, int most_copies);

  /// Sets the weights and their scales to the copy whose turn it is.
  void point_at(int call, device::Args& args) const;

  /// Along K, in another library's layout. Indexed groups are those of a matrix twice as deep, as in a shard.
  [[nodiscard]] static int groups(const Spec& spec);

  [[nodiscard]] const runtime::DeviceBuffer& memory() const { return memory_; }

 private:
  /// Bytes within a copy.
  struct Piece {
    std::size_t offset = 0;
    std::size_t bytes = 0;

    template <class T>
    [[nodiscard]] std::span<T> in(device::u8* copy) const {
      return {bytes == 0 ? nullptr : reinterpret_cast<T*>(copy + offset), bytes / sizeof(T)};
    }
  };

  /// One GEMM's matrices, of the routed experts or of the shared one.
  struct Part {
    codegen::Matrix shape;
    std::int64_t experts;
    Piece weights{};
    Piece scales{};
    Piece group_scales{};  // These two are for another library's layout
    Piece group_zeros{};
  };

  void fill(const Probe& probe, const Part& part, device::u8* copy, std::uint64_t seed) const;
  void fill_foreign(const Probe& probe, const Part& part, device::u8* copy, std::uint64_t seed) const;

  Spec spec_;
  std::array<Part, 4> parts_;
  std::size_t copy_bytes_ = 0;
  runtime::DeviceBuffer memory_;
};

/// One expert's weights, scales and zero points as a checkpoint holds them, without padding or repeated scales.
[[nodiscard]] double checkpoint_bytes(const Spec& spec, int width);

}  // namespace moejit::tuning
