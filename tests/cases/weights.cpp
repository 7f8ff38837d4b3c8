#include "tests/cases/weights.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>
#include <cstring>
#include <random>

#include "codegen/spec.hpp"
#include "reference/number.hpp"

namespace moejit::cases {
namespace {

using device::Packing;
using device::u8;

/// The codes of eight weights along K, which divides every width.
using Run = std::array<u8, 8>;

/// What some weights share. Only nvfp4 has both scales.
struct Group {
  double packed_scale;
  double fp32_scale;
  u8 zero;
};

/// One GEMM's matrices in a call.
class Stack {
 public:
  Stack(Call& call, Gemm gemm)
      : spec_(call.spec),
        gemm_(gemm),
        codes_(*std::array{&call.gate_up, &call.down, &call.shared_gate_up, &call.shared_down}[static_cast<int>(gemm)]),
        scales_(call.scales[static_cast<int>(gemm)]) {
    const bool shared = gemm >= Gemm::shared_gate_up;
    const int width = shared ? spec_.shared_intermediate : spec_.intermediate;
    const bool down = Position{gemm, 0, 0, 0, 0}.is_down();
    shape_ = down ? codegen::down_matrix(spec_, width) : codegen::gate_up_matrix(spec_, width);
    experts_ = shared ? std::min(width, 1) : codegen::local_experts(spec_);
    if (down && spec_.gemm_only) experts_ = 0;
    interleaved_ = spec_.interleaved && !shared && shape_.halves == 2;
  }

  [[nodiscard]] int depth() const { return shape_.depth; }

  template <class Visit>
  void for_each(int step, Visit visit) const {
    for (int row = 0; row < experts_ * shape_.halves * shape_.columns; ++row) {
      const int plane = row / shape_.columns;
      Position at{gemm_, plane / shape_.halves, plane % shape_.halves, row % shape_.columns, 0};
      for (; at.k < shape_.depth; at.k += step) visit(at);
    }
  }

  void store_native(const WeightFunction& value) const {
    for_each(1, [&](const Position& at) { codes_.set(row_of(at), at.k, value(at)); });
  }

  template <class RunAt, class GroupAt>
  void store(RunAt run_at, GroupAt group_at) const {
    codes_ = Tensor(DType::uint8, experts_, static_cast<int>(codegen::weight_bytes(spec_, shape_)));
    scales_ = Tensor(DType::fp32, experts_, static_cast<int>(codegen::scale_count(spec_, shape_)));
    if (codegen::is_packed(spec_)) {
      std::ranges::fill(codes_.bytes, 0);
      for_each(sizeof(Run), [&](const Position& at) { pack_run(at, run_at(at)); });
    } else {
      for_each(sizeof(Run),
               [&](const Position& at) { std::ranges::copy(run_at(at), &codes_.bytes[row_of(at) * depth() + at.k]); });
    }
    for_each(smallest_group, [&](const Position& at) { store_group(at, group_at(at)); });
  }

 private:
  static constexpr int smallest_group = 16;

  [[nodiscard]] int row_of(const Position& at) const {
    return at.expert * shape_.halves * shape_.columns +
           (interleaved_ ? 2 * at.column + at.half : at.half * shape_.columns + at.column);
  }

  [[nodiscard]] u8* unit_of(const Position& at) const {
    return &codes_.bytes[at.expert * codes_.columns +
                         packing_.unit_offset(shape_.halves, depth(), at.half, at.column, at.k)];
  }

  void pack_run(const Position& at, const Run& run) const {
    u8* unit = unit_of(at);
    const int row = at.column % Packing::rows;
    for (int k = at.k % Packing::depth; const u8 code : run) {
      // An integer's bits are adjacent, and in one byte.
      const int width = packing_.is_integer() ? packing_.code_bits() : 1;
      for (int bit = 0; bit < packing_.code_bits(); bit += width) {
        const unsigned place = packing_.code_bit(row, k, bit);
        unit[place / 8] |= (code >> bit & ((1 << width) - 1)) << place % 8;
      }
      ++k;
    }
  }

  [[nodiscard]] int scale_index(const Position& at) const {
    if (scales_.columns == shape_.halves) return at.half;
    if (spec_.weights != WeightFormat::fp8_block) return row_of(at) % scales_.columns;
    constexpr int side = device::scale_block;
    return (at.half * codegen::ceil_div(shape_.columns, side) + at.column / side) * codegen::ceil_div(depth(), side) +
           at.k / side;
  }

  void store_group(const Position& at, const Group& group) const {
    if (scales_.columns > 0) scales_.set(at.expert, scale_index(at), group.fp32_scale);
    if (!codegen::is_packed(spec_)) return;
    const int row = at.column % Packing::rows;
    const int k = at.k % Packing::depth;
    u8* scale = unit_of(at) + packing_.scale_offset(row, k);
    if (packing_.is_integer()) {
      const device::u16 bits = reference::to_bits(group.packed_scale, spec_.scale_dtype);
      std::memcpy(scale, &bits, sizeof(bits));
    } else {
      *scale = spec_.weights == WeightFormat::nvfp4 ? reference::to_e4m3(group.packed_scale)
                                                    : 127 + std::lround(std::log2(group.packed_scale));
    }
    if (spec_.zero_points) unit_of(at)[packing_.zero_offset(row, k)] = group.zero;
  }

  const Spec& spec_;
  Packing packing_ = codegen::packing_of(spec_);
  Gemm gemm_;
  Tensor& codes_;
  Tensor& scales_;
  codegen::Matrix shape_{};
  int experts_ = 0;
  bool interleaved_ = false;
};

Position first_of_matrix(const Position& at) { return {at.gemm, at.expert, at.half, 0, 0}; }

Position first_of_group(const Spec& spec, Position at) {
  const auto round_down = [](int& index, int size) { index = size == 0 ? 0 : index / size * size; };
  switch (spec.weights) {
    case WeightFormat::fp8_tensor: return first_of_matrix(at);
    case WeightFormat::fp8_block:
      round_down(at.column, device::scale_block);
      round_down(at.k, device::scale_block);
      break;
    case WeightFormat::mxfp4: round_down(at.k, 32); break;
    case WeightFormat::nvfp4: round_down(at.k, 16); break;
    default: round_down(at.k, codegen::is_packed(spec) ? spec.group_size : 0);
  }
  return at;
}

/// Random codes to pick from, and the root mean square of what they stand for.
struct Codebook {
  std::array<u8, 256> codes{};
  double size;

  Codebook(const Spec& spec, const Form& form) {
    const bool is_fp8 = device::is_fp8(codegen::packing_of(spec).format);
    const double integer_size = (spec.weights == WeightFormat::int4 ? 4.6 : 74) * (spec.zero_points ? 1.4 : 1);
    size = is_fp8 ? (form.tiny_weights ? 0x1p-6 : 160) : spec.weights >= WeightFormat::mxfp4 ? 2.9 : integer_size;
    std::mt19937_64 random(form.seed);
    std::normal_distribution<> normal(0, size);
    for (int i = 0; u8 & code : codes) code = is_fp8 ? reference::to_e4m3(normal(random)) : i++;
  }
};

u8 code_of(WeightFormat format, double value) {
  switch (format) {
    case WeightFormat::int4: return static_cast<u8>(value + 8);
    case WeightFormat::int8:
    case WeightFormat::int8_w8a8: return static_cast<u8>(static_cast<int>(value));
    case WeightFormat::mxfp4:
    case WeightFormat::nvfp4: return static_cast<u8>(2 * std::abs(value) + (value < 0 ? 8 : 0));
    default: return reference::to_e4m3(value);
  }
}

}  // namespace

double with_significant_bits(double value, int bits) {
  const double step = std::ldexp(1, std::ilogb(value) + 1 - bits);
  return std::trunc(value / step) * step;
}

std::uint64_t bits_at(const Position& at, std::uint64_t seed) { return XXH3_64bits_withSeed(&at, sizeof(at), seed); }

void randomize_quantized_weights(Call& call, const Form& form) {
  const Spec& spec = call.spec;
  const Codebook book(spec, form);
  const auto in_whole_layer = [&](Position at) {
    (at.is_down() ? at.k : at.column) += form.rank * spec.intermediate;
    return at;
  };
  // From a half to two, with a root mean square of one.
  const auto spread = [](std::uint64_t bits) { return std::exp2(static_cast<double>(bits % 4096) / 2048 - 1) / 1.16; };
  const double e4m3_scale = form.tiny_weights ? 0x1p-6 : 200;

  for (const Gemm gemm : {Gemm::gate_up, Gemm::down, Gemm::shared_gate_up, Gemm::shared_down}) {
    const Stack stack(call, gemm);
    const auto group_at = [&](const Position& at) -> Group {
      const double gain = at.is_down() ? 1 / form.gain / std::sqrt(form.ranks) : form.gain / form.input_size();
      const double usual = gain / std::sqrt(stack.depth()) / book.size;
      const std::uint64_t bits = bits_at(first_of_group(spec, in_whole_layer(at)), form.seed + 1);
      if (spec.weights == WeightFormat::nvfp4) {
        return {e4m3_scale * spread(bits),
                usual / e4m3_scale * std::sqrt(spread(bits_at(first_of_matrix(at), form.seed + 2))), 0};
      }
      const double scale = usual * spread(bits);
      return {scale, scale, static_cast<u8>(bits >> 32 & (spec.weights == WeightFormat::int4 ? 15 : 255))};
    };
    const auto run_at = [&](const Position& at) {
      auto run = std::bit_cast<Run>(bits_at(in_whole_layer(at), form.seed));
      for (u8& code : run) code = book.codes[code];
      return run;
    };
    stack.store(run_at, group_at);
  }
}

void set_weights(Call& call, Gemm gemm, const WeightFunction& value, const WeightFunction& scale) {
  const Spec& spec = call.spec;
  const Stack stack(call, gemm);
  if (spec.weights == WeightFormat::native) {
    return stack.store_native([&](const Position& at) { return value(at) * scale(at); });
  }
  const auto run_at = [&](Position at) {
    Run run{};
    for (u8& code : run) {
      code = code_of(spec.weights, value(at));
      ++at.k;
    }
    return run;
  };
  stack.store(run_at, [&](const Position& at) -> Group {
    const double factor = scale(first_of_group(spec, at));
    return {factor, codegen::is_packed(spec) ? 1 : factor, code_of(spec.weights, 0)};
  });
}

}  // namespace moejit::cases
