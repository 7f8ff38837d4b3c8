// One launch of an import kernel. Host and device code both include this file.
#pragma once

#include "formats.hpp"

namespace moejit::device {

/// Has the values of moejit_checkpoint.
enum class Checkpoint : int { gptq, gptq_v2, awq, compressed_tensors, gpt_oss, deepseek_mxfp4, modelopt, fp8_block };

/// The elements of a checkpoint's row that share a scale; 0 for all.
constexpr int checkpoint_group(const Packing& packing) {
  if (packing.is_integer()) return packing.group_size;
  return is_packed(packing.format) ? Packing::depth / packing.groups() : scale_block;
}

/// One matrix for each expert. A tensor that is absent has a null pointer.
struct Stack {
  u8* data;
  i64 expert_bytes;
  i64 row_bytes;

  [[nodiscard]] constexpr bool exists() const { return data != nullptr; }
  [[nodiscard]] constexpr Stack from(int expert) const {
    return {data + expert * expert_bytes, expert_bytes, row_bytes};
  }
  template <class T>
  [[nodiscard]] constexpr T& at(u32 row, u32 column) const {
    return reinterpret_cast<T*>(data + row * row_bytes)[column];
  }
};

enum class Role : int { gate, up, down };

enum class Defect : int { none, uneven_groups, uneven_down_groups, wrong_group, zero_too_large, zero_not_default };

/// The first value that could not be converted.
struct DefectReport {
  int claims;  // The thread that raises this from 0 writes the rest
  Defect defect;
  int expert;  // -1 for the shared one
  Role role;
  int place;  // The checkpoint's column for wrong_group, and its row for a zero
  int value;
};

/// One projection of a run of experts. Every Stack starts at the first of them.
struct ImportJob {
  static constexpr int warps = 8;
  static constexpr int threads = 32 * warps;
  static constexpr int units_per_block = 4 * warps;

  Role role;
  int halves;  // Of the matrix that it goes into
  int hidden;
  int width;  // The slice...
  int first_column;
  int full_width;  // ...of the checkpoint's intermediate width
  int first_row;   // Gate's and up's rows, among those of a fused tensor
  int row_step;

  Stack weights, scales, zeros, group_index, global_scale, bias;
  Stack gate_group_index, down_group_index;  // With act_order, they give the orders
  Type scale_type;

  Stack out_weights, out_scales, out_bias, input_order;
  bool interleaved;

  int first_expert;
  DefectReport* report;

  [[nodiscard]] constexpr bool is_down() const { return role == Role::down; }
  [[nodiscard]] constexpr int half() const { return role == Role::up ? halves - 1 : 0; }
  [[nodiscard]] constexpr int rows() const { return is_down() ? hidden : width; }
  [[nodiscard]] constexpr int depth() const { return is_down() ? width : hidden; }

  /// A packing block takes a strip of the intermediate width, one unit wide, and a piece of the hidden width.
  [[nodiscard]] constexpr int unit_width() const { return is_down() ? Packing::depth : Packing::rows; }
  [[nodiscard]] constexpr int unit_length() const { return is_down() ? Packing::rows : Packing::depth; }
  [[nodiscard]] constexpr int strips() const { return (width - 1) / unit_width() + 1; }
  [[nodiscard]] constexpr int pieces() const { return (hidden - 1) / (unit_length() * units_per_block) + 1; }

  /// For each expert. A sorting warp takes a group, and a copying thread 16 bytes.
  [[nodiscard]] constexpr int sorting_blocks(int group) const {
    return group == 0 ? 1 : (hidden - 1) / (group * warps) + 1;
  }
  [[nodiscard]] constexpr int copying_blocks() const { return (hidden / 16 * width - 1) / threads + 1; }
};

}  // namespace moejit::device
