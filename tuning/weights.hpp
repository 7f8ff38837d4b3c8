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

  [[nodiscard]] const runtime::DeviceBuffer& memory() const { return memory_; }

 private:
  /// One GEMM's matrices, of the routed experts or of the shared one. The offsets are within a copy.
  struct Part {
    codegen::Matrix shape;
    std::int64_t experts;
    std::size_t weights_offset = 0;
    std::size_t scales_offset = 0;
  };

  void fill(const Probe& probe, const Part& part, device::u8* copy, std::uint64_t seed) const;

  Spec spec_;
  std::array<Part, 4> parts_;
  std::size_t copy_bytes_ = 0;
  runtime::DeviceBuffer memory_;
};

/// One expert's weights, scales and zero points as a checkpoint holds them, without padding or repeated scales.
[[nodiscard]] double checkpoint_bytes(const Spec& spec, int width);

}  // namespace moejit::tuning
