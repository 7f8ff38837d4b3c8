/* The C ABI of moejit: a Mixture-of-Experts layer that is compiled, tuned and cached for one model and one GPU.
 *
 * Start each struct from its moejit_default_ function. That sets `struct_size`, by which later releases of the library,
 * whose structs have more fields at the end, go on serving programs built against this header. */
#ifndef MOEJIT_MOEJIT_H
#define MOEJIT_MOEJIT_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define MOEJIT_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum moejit_status {
  MOEJIT_OK,
  MOEJIT_INVALID_ARGUMENT,
  MOEJIT_UNSUPPORTED, /* A valid request that no kernel implements */
  MOEJIT_NO_DRIVER,   /* No CUDA driver, or no GPU */
  MOEJIT_NO_COMPILER, /* A kernel is not cached, and NVRTC is missing, unsuitable or forbidden */
  MOEJIT_COMPILE_ERROR,
  MOEJIT_CUDA_ERROR,
  MOEJIT_IO_ERROR,
  MOEJIT_INTERNAL_ERROR
} moejit_status;

enum moejit_dtype {
  MOEJIT_BF16,
  MOEJIT_FP16,
  MOEJIT_FP32,
  MOEJIT_INT32,
  MOEJIT_INT64,
  MOEJIT_E4M3,
  MOEJIT_INT8,
  MOEJIT_UINT8
};

enum moejit_weight_format {
  MOEJIT_WEIGHTS_NATIVE,
  MOEJIT_WEIGHTS_FP8_TENSOR,
  MOEJIT_WEIGHTS_FP8_CHANNEL,
  MOEJIT_WEIGHTS_FP8_BLOCK,
  MOEJIT_WEIGHTS_INT8,
  MOEJIT_WEIGHTS_INT8_W8A8,
  MOEJIT_WEIGHTS_INT4,
  MOEJIT_WEIGHTS_MXFP4,
  MOEJIT_WEIGHTS_NVFP4,
  MOEJIT_WEIGHTS_FP8_GROUP
};

enum moejit_router {
  MOEJIT_ROUTER_SOFTMAX,
  MOEJIT_ROUTER_TOPK_THEN_SOFTMAX,
  MOEJIT_ROUTER_SOFTMAX_GROUP_MAX,
  MOEJIT_ROUTER_SIGMOID_GROUPED,
  MOEJIT_ROUTER_SIGMOID_BIAS,
  MOEJIT_ROUTER_SQRTSOFTPLUS,
  MOEJIT_ROUTER_SOFTMAX_BIAS,
  MOEJIT_ROUTER_SIGMOID_ON_INPUT,
  MOEJIT_ROUTER_GEMMA4,
  MOEJIT_ROUTER_SPARSEMIXER
};

enum moejit_activation {
  MOEJIT_ACTIVATION_SWIGLU,
  MOEJIT_ACTIVATION_GEGLU_TANH,
  MOEJIT_ACTIVATION_SWIGLU_OAI,
  MOEJIT_ACTIVATION_SWIGLU_CLAMP,
  MOEJIT_ACTIVATION_SWIGLU_STEP,
  MOEJIT_ACTIVATION_SITU,
  MOEJIT_ACTIVATION_RELU2,
  MOEJIT_ACTIVATION_GELU,
  MOEJIT_ACTIVATION_GELU_TANH,
  MOEJIT_ACTIVATION_SILU,
  MOEJIT_ACTIVATION_NONE
};

enum moejit_layout { MOEJIT_LAYOUT_TOKENS, MOEJIT_LAYOUT_SORTED, MOEJIT_LAYOUT_BATCHED };

enum moejit_weight_layout { MOEJIT_WEIGHT_LAYOUT_OWN, MOEJIT_WEIGHT_LAYOUT_MARLIN, MOEJIT_WEIGHT_LAYOUT_WNA16 };

/* One layer. The fields are those of moejit::Spec, which spec.hpp explains; a flag is 0 or 1. */
typedef struct moejit_spec {
  uint32_t struct_size;
  int32_t experts, top_k, hidden, intermediate;
  int32_t dtype;   /* moejit_dtype */
  int32_t weights; /* moejit_weight_format */
  int32_t router;  /* moejit_router */
  int32_t renormalize;
  float routed_scale;
  int32_t groups, top_groups;
  float norm_floor, jitter;
  int32_t hash_routing;
  int32_t activation; /* moejit_activation */
  float activation_limit, activation_alpha;
  int32_t interleaved, transposed, gate_up_bias, down_bias;
  int32_t shared_intermediate, shared_gate;
  int32_t local_experts, first_expert, expert_map;
  int32_t layout; /* moejit_layout */
  int32_t batch_invariant;
  int32_t group_size, zero_points;
  int32_t scale_dtype; /* moejit_dtype */
  int32_t act_order, static_scales, quantized_input, smoothing, weight_only;
  int32_t gemm_only;
  int32_t weight_layout; /* moejit_weight_layout */
  int32_t indexed_groups;
} moejit_spec;

typedef enum moejit_log_level { MOEJIT_LOG_WARNING, MOEJIT_LOG_INFO } moejit_log_level;

/* Called one message at a time, possibly on a worker thread, and only during the call that was given it. */
typedef void (*moejit_log_function)(void* user, moejit_log_level level, const char* message);

enum { MOEJIT_CURRENT_DEVICE = -1, MOEJIT_FROM_ENVIRONMENT = -1 };

/* A null pointer leaves the choice to the environment variable. */
typedef struct moejit_options {
  uint32_t struct_size;
  int32_t max_tokens;      /* The most input rows in one call */
  int32_t device;          /* A CUDA device ordinal, or MOEJIT_CURRENT_DEVICE */
  int32_t tune;            /* 0, 1 or MOEJIT_FROM_ENVIRONMENT (MOEJIT_TUNE): search where there is no record */
  int32_t no_compile;      /* 0, 1 or MOEJIT_FROM_ENVIRONMENT (MOEJIT_NO_COMPILE): a cache miss is an error */
  int32_t portable;        /* Use only the instructions of sm_80 */
  double tune_seconds;     /* The search's budget; 0 means the library's own */
  const char* cache_dir;   /* MOEJIT_CACHE_DIR: the writable cache; "" for none */
  const char* cache_path;  /* MOEJIT_CACHE_PATH: read-only caches, with colons between them */
  const char* nvrtc;       /* MOEJIT_NVRTC: the path of libnvrtc */
  moejit_log_function log; /* MOEJIT_LOG */
  void* log_user;
  uint64_t cache_limit; /* Bytes of kernels in the writable cache; 0 for MOEJIT_CACHE_LIMIT, UINT64_MAX for no limit */
} moejit_options;

enum { MOEJIT_MAX_RANK = 4 };

/* Memory on a GPU. A tensor whose rank is 0 is absent. */
typedef struct moejit_tensor {
  void* data;
  int32_t dtype;  /* moejit_dtype */
  int32_t device; /* The CUDA device ordinal */
  int32_t rank;
  int64_t shape[MOEJIT_MAX_RANK];
  int64_t strides[MOEJIT_MAX_RANK]; /* In elements */
} moejit_tensor;

/* One call. T is the token count, E the number of local experts, and G is 2I with a gate and I without. */
typedef struct moejit_args {
  uint32_t struct_size;
  moejit_tensor input;   /* [T, H]; batched layout: [E, rows, H] */
  moejit_tensor logits;  /* [T, all experts], or else ids and weights */
  moejit_tensor ids;     /* [T, k] */
  moejit_tensor weights; /* [T, k]; sorted and batched layouts: optional, one for each row */
  moejit_tensor gate_up; /* [E, G, H]; transposed: [E, H, G] */
  moejit_tensor down;    /* [E, H, I]; transposed: [E, I, H] */
  moejit_tensor output;  /* The input's shape */
  void* workspace;       /* 16-byte aligned; its contents on entry do not matter */
  size_t workspace_bytes;

  moejit_tensor residual;       /* Optional, [T, H], in the tokens layout; may be the output itself */
  moejit_tensor gate_up_bias;   /* [E, G] */
  moejit_tensor down_bias;      /* [E, H] */
  moejit_tensor shared_gate_up; /* [2S, H], or [S, H] without a gate */
  moejit_tensor shared_down;    /* [H, S] */
  moejit_tensor shared_gate;    /* [H] */
  moejit_tensor selection_bias; /* [all experts] */
  moejit_tensor expert_scales;  /* [all experts] */
  moejit_tensor token_ids;      /* [T] */
  moejit_tensor hash_table;     /* [vocabulary, k] */
  moejit_tensor expert_map;     /* [all experts], int32 */
  moejit_tensor counts;         /* [E], int32 */
  moejit_tensor chosen_ids;     /* Optional output, [T, k] */
  moejit_tensor chosen_weights; /* Optional output, [T, k], fp32 */

  /* Quantised layers. FP8 weights are e4m3 and int8_w8a8 weights int8, in the shapes above; those of int4, int8, mxfp4
   * and nvfp4 are uint8 [E, bytes] from an import call. All scales are fp32. For a matrix [N, K] that stacks P parts
   * (2 for gate and up, else 1), they are [E, P] for fp8_tensor and nvfp4, [E, N] for fp8_channel and int8_w8a8, and
   * [E, P x ceil(N / P / 128), ceil(K / 128)] for fp8_block. A shared expert's have no E. Axes of size 1 are free. */
  moejit_tensor gate_up_scales, down_scales, shared_gate_up_scales, shared_down_scales;
  moejit_tensor input_scale;      /* static_scales: [1] */
  moejit_tensor activation_scale; /* static_scales: [1], for the second GEMM's input */
  moejit_tensor input_scales; /* quantized_input without static_scales: [T, ceil(H / 128)] for fp8_block, else [T] */
  moejit_tensor smoothing;    /* [E, I] */
  moejit_tensor input_order;  /* act_order: [E, H], int32, from the import call */

  /* A GEMM alone (gemm_only), with K = hidden and N = intermediate. Its weights are `gate_up`, with that tensor's bias
   * and scales. The output is [T x k, N] or [T, k, N], and `weights` are optional. In the tokens layout the slots'
   * experts come from `ids`, or else from the next four, and the row of a skipped slot becomes zeros. */
  moejit_tensor sorted_slots;  /* [entries], int32: blocks of one expert's slots; any other value is padding */
  moejit_tensor block_experts; /* [at least ceil(entries / block_rows)], int32: local ids; any other skips the block */
  moejit_tensor used_entries;  /* Optional, [1], int32: how many of the entries count */
  int32_t block_rows;
  moejit_tensor
      output_rows; /* Sorted layout, optional, [rows], int32: where each row is stored, in an output of any height */

  /* A weight_layout other than our own, with b bits a weight and `groups` along K. The scales have scale_dtype.
   *   marlin  gate_up int32 [E, K / 16, N x b / 2], scales [E, groups, N], zeros int32 [E, groups, N x b / 32]
   *   wna16   gate_up uint8 [E, N, K x b / 8], scales [E, N, groups], zeros uint8 [E, N x b / 8, groups]
   * Marlin's mxfp4 and nvfp4 scales are uint8, and nvfp4's global scale is `gate_up_scales`, all as vLLM keeps them. */
  moejit_tensor group_scales, group_zeros;
  moejit_tensor group_index; /* indexed_groups: [E, K], int32 */
} moejit_args;

/* What making a plan, or building a cache, took. */
typedef struct moejit_stats {
  uint32_t struct_size;
  int32_t compiled; /* Kernels compiled, tuning candidates among them */
  int32_t cached;   /* Kernels read from the cache */
  int32_t tuned;    /* Token ranges searched */
  double seconds;
} moejit_stats;

typedef struct moejit_plan moejit_plan;
struct CUstream_st; /* A pointer to it is both a CUstream and a cudaStream_t */

MOEJIT_API const char* moejit_version(void);

/* The message of this thread's latest failure, valid until its next one. */
MOEJIT_API const char* moejit_last_error(void);

/* Does all the slow work: compiles or loads, and tunes, the kernels for every token count up to the maximum.
 * `options` may be null. */
MOEJIT_API moejit_status moejit_plan_create(const moejit_spec* spec, const moejit_options* options, moejit_plan** plan);

/* The plan must outlive its queued work and every graph that captured it. Null is allowed. */
MOEJIT_API void moejit_plan_destroy(moejit_plan* plan);

/* Checks the tensors and queues the layer. It never compiles, loads, allocates, locks or waits. */
MOEJIT_API moejit_status moejit_plan_run(const moejit_plan* plan, const moejit_args* args, struct CUstream_st* stream);

/* Enough for any call with up to `tokens` tokens. It does not depend on tuning. */
MOEJIT_API moejit_status moejit_plan_workspace_bytes(const moejit_plan* plan, int32_t tokens, size_t* bytes);

/* The name of the kernel configuration that serves `tokens` tokens, valid as long as the plan. */
MOEJIT_API moejit_status moejit_plan_config(const moejit_plan* plan, int32_t tokens, const char** config);

MOEJIT_API moejit_status moejit_plan_stats(const moejit_plan* plan, moejit_stats* stats);

/* Fills the writable cache for an architecture such as "sm_90a". It needs no GPU. `stats` may be null. */
MOEJIT_API moejit_status moejit_build_cache(const moejit_spec* spec, const moejit_options* options, const char* arch,
                                            moejit_stats* stats);

#define MOEJIT_ZEROED(type, name)  \
  type name;                       \
  memset(&(name), 0, sizeof name); \
  (name).struct_size = sizeof name

static inline moejit_spec moejit_default_spec(void) {
  MOEJIT_ZEROED(moejit_spec, spec);
  spec.renormalize = 1;
  spec.routed_scale = 1.0F;
  spec.groups = 1;
  spec.top_groups = 1;
  spec.norm_floor = 1e-12F;
  spec.jitter = 0.01F;
  spec.activation_limit = 7.0F;
  spec.activation_alpha = 1.702F;
  spec.group_size = 128;
  return spec;
}

static inline moejit_options moejit_default_options(void) {
  MOEJIT_ZEROED(moejit_options, options);
  options.max_tokens = 16384;
  options.device = MOEJIT_CURRENT_DEVICE;
  options.tune = MOEJIT_FROM_ENVIRONMENT;
  options.no_compile = MOEJIT_FROM_ENVIRONMENT;
  return options;
}

static inline moejit_args moejit_default_args(void) {
  MOEJIT_ZEROED(moejit_args, args);
  return args;
}

static inline moejit_stats moejit_default_stats(void) {
  MOEJIT_ZEROED(moejit_stats, stats);
  return stats;
}

#undef MOEJIT_ZEROED

/* Describes a row-major tensor without gaps. It has no cast, since any would warn under some users' flags. */
static inline moejit_tensor moejit_contiguous(const void* data, int32_t dtype, int32_t device, int32_t rank,
                                              const int64_t* shape) {
  moejit_tensor tensor;
  int64_t stride = 1;
  memset(&tensor, 0, sizeof tensor);
  memcpy(&tensor.data, &data, sizeof data);
  tensor.dtype = dtype;
  tensor.device = device;
  tensor.rank = rank;
  for (int32_t axis = rank <= MOEJIT_MAX_RANK ? rank : 0; axis-- > 0;) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
    __builtin_mul_overflow(stride, shape[axis], &stride); /* A shape so large is refused by the call that gets it */
  }
  return tensor;
}

#ifdef __cplusplus
}
#endif

#endif
