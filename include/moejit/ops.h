/* The steps of the layer as stand-alone ops, for an engine that replaces one at a time. docs/ops.md explains them. The
 * grouped GEMM is a plan whose spec has gemm_only.
 *
 * T is the token count, k is top_k, and slot t x k + j is token t's choice j. "Floats" are bf16, fp16 or fp32, and
 * "integers" int32 or int64, chosen call by call. Rows may be any one distance apart, unless a tensor says otherwise.
 * Start each struct from its moejit_default_ function. */
#ifndef MOEJIT_OPS_H
#define MOEJIT_OPS_H

#include "moejit/moejit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* With the fields of the spec that each reads. It ignores the rest, so a layer's spec serves them all. */
typedef enum moejit_op_kind {
  MOEJIT_OP_TOP_K,       /* experts, top_k, and those from router to hash_routing */
  MOEJIT_OP_ALIGN,       /* experts, local_experts, first_expert, expert_map */
  MOEJIT_OP_TOKEN_INDEX, /* The same */
  MOEJIT_OP_EXPAND,      /* top_k, hidden (any), dtype (any) */
  MOEJIT_OP_ACTIVATION,  /* intermediate (any), dtype (floats), and those from activation to interleaved */
  MOEJIT_OP_SUM          /* top_k, hidden (any), dtype (floats) */
} moejit_op_kind;

/* Each token's k experts, best first and with ties to the lower id, and their weights. */
typedef struct moejit_top_k_args {
  uint32_t struct_size;
  moejit_tensor logits;  /* [T, experts], floats */
  moejit_tensor ids;     /* Output, [T, k], integers */
  moejit_tensor weights; /* Output, [T, k], fp32 */

  /* For the routers that select with a bias; optional. [experts] or [T, experts], floats */
  moejit_tensor selection_bias;
  int32_t bias_includes_scores; /* selection_bias holds score + bias, and is ranked as it is */
  int32_t activated;            /* For the same routers: `logits` holds the scores themselves */
  float norm_epsilon;           /* If not 0, weights are divided by their sum plus this; needs renormalize off */

  moejit_tensor expert_scales; /* gemma4: [experts], floats */
  moejit_tensor token_ids;     /* hash_routing: [T], integers */
  moejit_tensor hash_table;    /* hash_routing: [vocabulary, k], integers */
  moejit_tensor is_padding;    /* Optional, [T], uint8: such a row gets ids of -1 and weights of 0 */
  moejit_tensor slot_numbers;  /* Optional output, [T, k], int32: t x k + j */
  int32_t choice_major;        /* slot_numbers are j x T + t instead */
} moejit_top_k_args;

/* Lists the slots by local expert, each expert's in ascending order and padded to whole blocks. A slot whose id is not
 * a local expert's is left out. Every element of the outputs is written, and outputs too short for the worst case are
 * refused. All tensors are contiguous. */
typedef struct moejit_align_args {
  uint32_t struct_size;
  moejit_tensor ids;           /* [T, k] with any k, or [slots]; integers, int8 or uint8 */
  moejit_tensor expert_map;    /* Where the spec has it: [experts], int32 */
  moejit_tensor sorted_slots;  /* Output, [entries], int32. Padding, and the tail, is T x k */
  moejit_tensor block_experts; /* Output, [blocks], int32: local ids */
  moejit_tensor used_entries;  /* Output, [1], int32 */
  moejit_tensor kept_slots;    /* Optional output, [T x k], int32: each slot's own number, or -1 if it is left out */
  int32_t block_rows;
  int32_t tail_expert;   /* block_experts past the last block; -1 at first */
  int32_t token_numbers; /* sorted_slots holds each slot's token instead, and its padding is 0 */
  void* workspace;       /* 16-byte aligned; its contents on entry do not matter */
  size_t workspace_bytes;
} moejit_align_args;

/* The same order without padding. All tensors are contiguous. */
typedef struct moejit_token_index_args {
  uint32_t struct_size;
  moejit_tensor ids;        /* As for align */
  moejit_tensor expert_map; /* As for align */
  moejit_tensor slot_rows;  /* Output, [T x k], int32: each slot's sorted row, or -1 */
  moejit_tensor row_slots;  /* Output, [T x k], int32: each sorted row's slot, and -1 past the last */
  moejit_tensor counts;     /* Output, [local experts], int32 */
  moejit_tensor used_rows;  /* Optional output, [1], int32: the sum of the counts */
  void* workspace;          /* As for align */
  size_t workspace_bytes;
} moejit_token_index_args;

/* output[r] = input[row_slots[r] / k], or zeros where that is no slot. */
typedef struct moejit_expand_args {
  uint32_t struct_size;
  moejit_tensor input;     /* [T, H] */
  moejit_tensor row_slots; /* [rows], integers */
  moejit_tensor output;    /* [rows, H] */
} moejit_expand_args;

typedef struct moejit_activation_args {
  uint32_t struct_size;
  moejit_tensor input;  /* [rows, 2I], or [rows, I] without a gate */
  moejit_tensor output; /* [rows, I] */
} moejit_activation_args;

/* output[t] = scale x (the sum over j of weights[t, j] x input[t, j]) + residual[t], in fp32 and in the order of j. A
 * dropped slot's row and weight do not count, whatever they hold. */
typedef struct moejit_sum_args {
  uint32_t struct_size;
  moejit_tensor input;      /* [T, k, H]; with slot_rows, [rows, H] */
  moejit_tensor output;     /* [T, H] */
  moejit_tensor weights;    /* Optional, [T, k], floats */
  moejit_tensor mask;       /* Optional, [T, k], uint8: anything but 0 drops the slot */
  moejit_tensor ids;        /* Optional, [T, k], integers: a negative id drops the slot... */
  moejit_tensor expert_map; /* ...as does one that this lacks or maps below 0. Optional, [any], int32 */
  moejit_tensor slot_rows;  /* Optional, [T, k], integers: each slot's input row; any other value drops the slot */
  moejit_tensor residual;   /* Optional, [T, H]; may be the output itself */
  float scale;              /* 1 at first */
} moejit_sum_args;

typedef struct moejit_op moejit_op;

/* Does all the slow work: compiles or loads the kernels. One op serves every token count, on any number of threads and
 * streams. `kind` is a moejit_op_kind. `options` may be null; its max_tokens and tuning fields are ignored. */
MOEJIT_API moejit_status moejit_op_create(int32_t kind, const moejit_spec* spec, const moejit_options* options,
                                          moejit_op** op);

/* The op must outlive its queued work and every graph that captured it. Null is allowed. */
MOEJIT_API void moejit_op_destroy(moejit_op* op);

/* What a call with `slots` = T x k slots needs. It is 0 for few slots and for all but align and token index, and never
 * more than 128 bytes for each local expert. */
MOEJIT_API moejit_status moejit_op_workspace_bytes(const moejit_op* op, int64_t slots, size_t* bytes);

/* Each checks the tensors and queues the op, which must be of its kind. None compiles, loads, allocates, locks or
 * waits. */
MOEJIT_API moejit_status moejit_top_k_run(const moejit_op* op, const moejit_top_k_args* args,
                                          struct CUstream_st* stream);
MOEJIT_API moejit_status moejit_align_run(const moejit_op* op, const moejit_align_args* args,
                                          struct CUstream_st* stream);
MOEJIT_API moejit_status moejit_token_index_run(const moejit_op* op, const moejit_token_index_args* args,
                                                struct CUstream_st* stream);
MOEJIT_API moejit_status moejit_expand_run(const moejit_op* op, const moejit_expand_args* args,
                                           struct CUstream_st* stream);
MOEJIT_API moejit_status moejit_activation_run(const moejit_op* op, const moejit_activation_args* args,
                                               struct CUstream_st* stream);
MOEJIT_API moejit_status moejit_sum_run(const moejit_op* op, const moejit_sum_args* args, struct CUstream_st* stream);

#define MOEJIT_DEFAULT_ARGS(name, ...)                                    \
  static inline moejit_##name##_args moejit_default_##name##_args(void) { \
    moejit_##name##_args args;                                            \
    memset(&args, 0, sizeof args);                                        \
    args.struct_size = sizeof args;                                       \
    __VA_ARGS__;                                                          \
    return args;                                                          \
  }

MOEJIT_DEFAULT_ARGS(top_k, )
MOEJIT_DEFAULT_ARGS(align, args.tail_expert = -1)
MOEJIT_DEFAULT_ARGS(token_index, )
MOEJIT_DEFAULT_ARGS(expand, )
MOEJIT_DEFAULT_ARGS(activation, )
MOEJIT_DEFAULT_ARGS(sum, args.scale = 1.0F)

#undef MOEJIT_DEFAULT_ARGS

#ifdef __cplusplus
}
#endif

#endif
