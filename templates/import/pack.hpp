// From any reader to the packed layout. A warp writes a unit at a time, and a lane the chunks that it will later read.
#pragma once

#include "import/order.hpp"
#include "import/readers.hpp"

namespace moejit::device {

/// `Format` has the constants `checkpoint`, `packing` and `act_order`. "Packed" rows and columns count from the start
/// of the slice, and "source" ones are the checkpoint's.
template <class Format>
class Packer {
 public:
  MOEJIT_DEVICE explicit Packer(const ImportJob& job)
      : job_(job),
        expert_(ptx::block_index() / job.pieces() / job.strips()),
        strip_(ptx::block_index() / job.pieces() % job.strips() * job.unit_width()),
        piece_(ptx::block_index() % job.pieces()),
        reader_(reader_of<Format>({job.weights.from(expert_), job.scales.from(expert_), job.zeros.from(expert_)})) {
    if constexpr (Format::act_order) {
      strip_order_ =
          sort_strip<Format>(job, expert_, job.first_column + strip_, smaller(job.unit_width(), job.width - strip_));
    }
  }

  MOEJIT_DEVICE void run() const {
    if (piece_ == 0) copy_vectors();
    MOEJIT_NO_UNROLL
    for (int index = warp_index(); index < ImportJob::units_per_block; index += ImportJob::warps) {
      const int along = (piece_ * ImportJob::units_per_block + index) * job_.unit_length();
      if (along >= job_.hidden) return;
      const int row = job_.is_down() ? along : strip_;
      const int k = job_.is_down() ? strip_ : along;
      u8* unit =
          job_.out_weights.from(expert_).data + packing().unit_offset(job_.halves, job_.depth(), job_.half(), row, k);
      write_codes(unit, row, k);
      write_scales(unit, row, k, groups_agree(row, k));
    }
  }

 private:
  static constexpr Packing packing() { return Format::packing; }
  static constexpr int bits = packing().code_bits();
  static constexpr u32 default_zero = 1U << (bits - 1);
  static constexpr u32 sign_flip = bits == 8 ? default_zero : 0;  // Checkpoints' 8-bit codes are unsigned, ours signed
  static constexpr u16 nan_scale = 0x7FFF;                        // In bf16 and in fp16

  MOEJIT_DEVICE int source_of_intermediate(int index) const {
    return Format::act_order ? strip_order_[index - strip_] : job_.first_column + index;
  }

  /// Both give `no_column` for padding, and for what a defect leaves unknown.
  MOEJIT_DEVICE int source_row(int row) const {
    if (row >= job_.rows()) return no_column;
    if (job_.is_down()) return row;
    const int source = source_of_intermediate(row);
    return source == no_column ? no_column : job_.first_row + source * job_.row_step;
  }
  MOEJIT_DEVICE int source_column(int k) const {
    if (k >= job_.depth()) return no_column;
    if (job_.is_down()) return source_of_intermediate(k);
    return Format::act_order ? job_.input_order.from(expert_).template at<int>(0, k) : k;
  }

  MOEJIT_DEVICE int group_of(int k) const {
    constexpr int size = checkpoint_group(packing());
    return size == 0 ? 0 : (k + (job_.is_down() ? job_.first_column : 0)) / larger(size, 1);
  }

  MOEJIT_DEVICE void report(Defect defect, int place, int value) const {
    DefectReport& report = *job_.report;
    if (report.claims != 0 || ptx::atomic_add(&report.claims, 1) != 0) return;
    report.defect = defect;
    report.expert = job_.first_expert + expert_;
    report.role = job_.role;
    report.place = place;
    report.value = value;
  }

  /// Every lane's bits lie as lane 0's do, so their places are constants.
  MOEJIT_DEVICE void write_codes(u8* unit, int first_row, int first_k) const {
    constexpr int chunk_bits = 8 * sizeof(Chunk);
    static_assert(packing().code_bit(1, 2, 0) - packing().code_bit(0, 0, 0) == 5 * chunk_bits);
    const int lane = lane_index();
    const int rows[] = {source_row(first_row + lane / 4), source_row(first_row + lane / 4 + 8)};
    Chunk chunks[bits / 4] = {};
    MOEJIT_UNROLL
    for (int i = 0; i < Packing::depth / 4; ++i) {
      const int k = i / 2 * 8 + i % 2;
      const int column = source_column(first_k + lane % 4 * 2 + k);
      MOEJIT_UNROLL
      for (int half = 0; half < 2; ++half) {
        // Padding is read too, and dropped: without branches the loads overlap.
        const u32 keep = (rows[half] | column) < 0 ? 0 : ~0U;
        const u32 code = (reader_.code(larger(rows[half], 0), larger(column, 0)) ^ sign_flip) & keep;
        MOEJIT_UNROLL
        for (int bit = 0; bit < bits; ++bit) {
          const int place = packing().code_bit(8 * half, k, bit);
          chunks[place / (32 * chunk_bits)].pairs[place % chunk_bits / 32] |= (code >> bit & 1) << place % 32;
        }
      }
    }
    MOEJIT_UNROLL
    for (int i = 0; i < bits / 4; ++i) reinterpret_cast<Chunk*>(unit)[32 * i + lane] = chunks[i];
  }

  /// Whether every row and column of the unit was found, and g_idx puts each column in the group that it is packed in.
  MOEJIT_DEVICE bool groups_agree(int first_row, int first_k) const {
    if (!packing().is_integer() || !job_.group_index.exists()) return true;
    const int row = first_row + lane_index() % Packing::rows;
    bool agree = true;
    for (int k = first_k + lane_index(); k < smaller(first_k + Packing::depth, job_.depth()); k += 32) {
      const int column = source_column(k);
      const int group = job_.group_index.from(expert_).template at<int>(0, larger(column, 0));
      if (column != no_column && group == group_of(k)) continue;
      agree = false;
      report(column == no_column ? Defect::uneven_groups : Defect::wrong_group, column, group);
    }
    if (row < job_.rows() && source_row(row) == no_column) {
      agree = false;
      report(Defect::uneven_down_groups, 0, 0);
    }
    return ptx::ballot(!agree) == 0;
  }

  MOEJIT_DEVICE void write_scales(u8* unit, int first_row, int first_k, bool groups_agree) const {
    using Scale = decltype(reader_.scale(0, 0));
    for (int index = lane_index(); index < Packing::rows * packing().groups(); index += 32) {
      const int row = index % Packing::rows;
      const int k = index / Packing::rows * (Packing::depth / packing().groups());
      const int source = source_row(first_row + row);
      const bool exists = source != no_column && first_k + k < job_.depth();
      Scale scale = exists ? reader_.scale(source, group_of(first_k + k)) : 0;
      if constexpr (packing().is_integer()) {
        const u32 zero = exists && job_.zeros.exists() ? reader_.zero(source, group_of(first_k + k)) : default_zero;
        const bool fits = packing().zero_points ? zero >> bits == 0 : zero == default_zero;
        if (!fits) report(zero >> bits != 0 ? Defect::zero_too_large : Defect::zero_not_default, source, zero);
        if (!fits || !groups_agree) scale = nan_scale;
        if (packing().zero_points) unit[packing().zero_offset(row, k)] = exists ? zero ^ sign_flip : 0;
      }
      *reinterpret_cast<Scale*>(unit + packing().scale_offset(row, k)) = scale;
    }
  }

  /// The strip's bias, and the matrix's own scale.
  MOEJIT_DEVICE void copy_vectors() const {
    const int row = strip_ + ptx::thread_index();
    if (job_.bias.exists() && ptx::thread_index() < Packing::rows && source_row(row) != no_column) {
      const int place = job_.interleaved ? 2 * row + job_.half() : job_.half() * job_.width + row;
      job_.out_bias.from(expert_).template at<u16>(0, place) =
          job_.bias.from(expert_).template at<u16>(0, source_row(row));
    }
    if (packing().format == WeightFormat::nvfp4 && row == 0) {
      const float scale = job_.global_scale.from(expert_).template at<float>(0, 0);
      job_.out_scales.from(expert_).template at<float>(0, job_.half()) =
          Format::checkpoint == Checkpoint::compressed_tensors ? 1.0F / scale : scale;
    }
  }

  const ImportJob& job_;
  int expert_;
  int strip_;
  int piece_;
  decltype(reader_of<Format>({})) reader_;
  const int* strip_order_ = nullptr;
};

}  // namespace moejit::device
