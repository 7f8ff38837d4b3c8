// One call's tensors, as the host passes them to every kernel. Host and device code both include this file.
#pragma once

#include "moejit/enums.hpp"

namespace moejit::device {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

using Type = DType;

/// Rows of the layer's dtype, each 16-byte aligned. The stride is in elements, and small enough that its bytes fit 32
/// bits.
struct Rows {
  u16* data;
  i64 stride;
};

/// Rows of scalars whose type the caller chooses call by call. The stride is in elements; a vector is one row.
struct Table {
  void* data;
  i64 stride;
  Type type;
};

/// The fp32 scales of one GEMM's weights. With G = 2 for a gated GEMM and else 1, and N columns of depth K, they are
/// [E, G] for fp8_tensor and nvfp4; [E, G x N] in the weights' row order for fp8_channel and int8_w8a8; and
/// [E, G, ceil(N / 128), ceil(K / 128)] for fp8_block. A shared expert's have E = 1.
struct WeightScales {
  const float* gate_up;
  const float* down;
};

/// Slots listed by expert, in blocks of `block_rows` entries, as an align op leaves them. An entry that is no slot is
/// padding, and a block whose expert is not a local one is skipped.
struct SlotBlocks {
  const int* slots;    // [entries]
  const int* experts;  // [ceil(entries / block_rows)], local ids
  const int* used;     // Optional, one value: how many of the entries count
  int entries;
  int block_rows;
};

/// What another library's layout keeps apart from the codes. All are contiguous and 16-byte aligned.
struct GroupTerms {
  const u16* scales;  // marlin: [E, groups, N]; wna16: [E, N, groups]
  const void* zeros;  // marlin: [E, groups, N x bits / 32] words; wna16: [E, N x bits / 8, groups] bytes
  const int* index;   // indexed_groups: [E, K], the group of each packed column; any other value reads as group 0
  int groups;
};

/// A tensor that is absent has a null pointer. E is the number of local experts, except where it says "all".
struct Args {
  int tokens;     // Input rows; in the batched layout, E x batch_rows
  Table logits;   // [T, all experts], floats
  Table ids;      // [T, k], integers: used with `weights` in place of the router
  Table weights;  // [T, k], floats; in the sorted and batched layouts an optional [rows, 1]
  Rows input;
  Rows output;
  Rows residual;  // Optional, added in the sum; may be the output itself

  // Contiguous and 16-byte aligned. Packed weights are [E, Packing::matrix_bytes].
  const void* gate_up;
  const void* down;
  const u16* gate_up_bias;     // [E, 2I], or [E, I] without a gate
  const u16* down_bias;        // [E, H]
  const void* shared_gate_up;  // [2S, H], or [S, H] without a gate
  const void* shared_down;     // [H, S]
  const u16* shared_gate;      // [H]

  Table selection_bias;  // [all experts], floats
  Table expert_scales;   // [all experts], floats: gemma4
  Table token_ids;       // [T, 1], integers: hash routing. One outside the table skips the token's routed slots
  Table hash_table;      // [vocabulary, k], integers
  int vocabulary;
  const int* expert_map;  // [all experts]: the local index, or any other value for an expert held elsewhere

  WeightScales scales;
  WeightScales shared_scales;
  const float* input_scale;       // Static scales, one value each: the input's...
  const float* activation_scale;  // ...and the activations'
  // A quantised input has bytes in `input`, whose stride still counts 16-bit units. Unless its scale is static:
  Table input_scales;      // fp32; [rows, ceil(H / 128)] for fp8_block, else [rows, 1]
  const float* smoothing;  // [E, I]
  const int* input_order;  // [E, H]: the input column that meets each packed column; any other value reads as zero

  // Sorted and batched layouts. Counts are clamped to the rows that exist; rows past them are left alone.
  const int* counts;  // [E]
  int batch_rows;

  // Optional outputs: the router's choice, best first, before any expert map.
  Table chosen_ids;      // [T, k], integers
  Table chosen_weights;  // [T, k], fp32

  // A GEMM alone has [T x k, N] for its output, and `weights` are optional. In the tokens layout it takes `ids` or
  // `blocks`, and the row of a skipped slot becomes zeros.
  SlotBlocks blocks;
  const int* output_rows;  // Sorted layout, optional: [rows]. Where each row is stored; any other value drops it
  GroupTerms group_terms;
  int output_height;  // With output_rows: the rows of the output
};

/// One slot (a token and one of its choices) in expert order.
struct alignas(8) SortedRow {
  int slot;
  float weight;
};

/// Consecutive sorted rows of one expert, no more than a block, or a pair of them, multiplies at once.
struct alignas(16) RowTile {
  int expert;
  int first_row;
  short rows;
  bool is_only_reader;    // Of this expert's weights, together with any partner
  bool shares_weights;    // In a pair of blocks, the other one's tile is of the same expert
  int finished_up_tiles;  // The persistent kernel counts here, so that the down GEMM knows when to start
};

struct alignas(16) TileQueue {
  int tiles;
  int next_ticket;
  int finished_down_tiles;  // Once for each block that had a part in them
};

/// The caller's workspace, divided up.
struct Scratch {
  TileQueue* queue;
  RowTile* tiles;
  SortedRow* rows;
  int* slot_experts;      // [slots]: the local expert, or -1 for a skipped slot
  int* slot_places;       // [slots]: the sorted row, or -1
  SortedRow* slot_ranks;  // [slots]: the slot's rank among its routing block's slots of that expert, and its weight
  int* block_counts;      // [routing blocks, experts]
  u16* activations;       // [slots, I], in expert order
  u16* slot_rows;         // [slots, H], in expert order: the outputs, and before them any copy of the inputs
  u8* input_bytes;        // [tokens, H]: the input in 8 bits, unless it is copied to the start of each of the slot rows
  u8* activation_bytes;   // [slots, I]: the activations in 8 bits
  float* input_scales;    // [slots, ceil(H / 128)]
  float* activation_scales;  // [slots, ceil(I / 128)]
};

/// The first parameter of every kernel.
struct Params {
  Args args;
  Scratch scratch;
  // As arguments, these let every config share one sorting kernel.
  int tile_rows;  // The most rows in a RowTile
  int tile_unit;  // All but an expert's last tile have a multiple of this many
  int paired;     // 1 where two blocks take adjacent tiles together, and else 0
};

struct alignas(128) TensorMap {
  unsigned char opaque[128];
};

/// The second parameter of a kernel that uses TMA.
struct TensorMaps {
  static constexpr int gate_up = 0, down = 1, shared_gate_up = 2, shared_down = 3;
  static constexpr int sorted_input = 4, activations = 5, count = 6;
  TensorMap maps[count];
};

}  // namespace moejit::device
