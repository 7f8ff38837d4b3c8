/* Converts a quantised checkpoint's tensors, on the GPU and without loss, into the weights that a plan takes. */
#ifndef MOEJIT_IMPORT_H
#define MOEJIT_IMPORT_H

#include "moejit/moejit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* With the spec's weight formats that each can become. */
typedef enum moejit_checkpoint {
  MOEJIT_CHECKPOINT_GPTQ,               /* int4, int8: checkpoint_format "gptq", whose zeros are stored less 1 */
  MOEJIT_CHECKPOINT_GPTQ_V2,            /* int4, int8 */
  MOEJIT_CHECKPOINT_AWQ,                /* int4 */
  MOEJIT_CHECKPOINT_COMPRESSED_TENSORS, /* int4, int8, mxfp4, nvfp4 */
  MOEJIT_CHECKPOINT_GPT_OSS,            /* mxfp4 */
  MOEJIT_CHECKPOINT_DEEPSEEK_MXFP4,     /* mxfp4 */
  MOEJIT_CHECKPOINT_MODELOPT,           /* mxfp4, nvfp4 */
  MOEJIT_CHECKPOINT_FP8_BLOCK           /* fp8_block */
} moejit_checkpoint;

/* One projection's tensors: contiguous, unsharded, and as the checkpoint has them. It is converted if it has weights or
 * scales. docs/quantisation.md gives the shapes. */
typedef struct moejit_projection {
  moejit_tensor weights;
  moejit_tensor scales;
  moejit_tensor zeros;
  moejit_tensor group_index;  /* g_idx */
  moejit_tensor global_scale; /* nvfp4 */
  moejit_tensor bias;         /* Of gate and up, where the spec has gate_up_bias; not for fp8_block */
} moejit_projection;

/* Any of the projections of one expert, or of a run of experts. */
typedef struct moejit_source {
  uint32_t struct_size;
  int32_t shared;          /* 1 for the shared expert */
  int32_t first_expert;    /* The local index of the first expert given */
  int32_t stacked_experts; /* The length of every tensor's leading axis; 0 for one expert without that axis */
  int32_t full_width;      /* The checkpoint's intermediate width; 0 if it is the spec's */
  int32_t first_column;    /* Where this rank's slice of that width starts */
  /* With act_order, gate and up can only be converted together with gate's and down's group_index. */
  moejit_projection gate;
  moejit_projection up;
  moejit_projection gate_up; /* In place of the two: in halves, or alternating if the spec is interleaved */
  moejit_projection down;
} moejit_source;

typedef struct moejit_importer moejit_importer;

/* Does all the slow work: compiles or loads the kernels. One importer serves every layer of that spec, on any number of
 * threads and streams. `options` may be null. */
MOEJIT_API moejit_status moejit_importer_create(const moejit_spec* spec, int32_t checkpoint,
                                                const moejit_options* options, moejit_importer** importer);

/* The importer must outlive its queued work. Null is allowed. */
MOEJIT_API void moejit_importer_destroy(moejit_importer* importer);

/* Describes the tensors of `layer` that importing writes, with null data for the caller to allocate, and leaves the
 * others alone. */
MOEJIT_API moejit_status moejit_importer_describe(const moejit_importer* importer, moejit_args* layer);

/* Checks the tensors and queues their conversion into their part of `layer`. It never compiles, loads or waits, and
 * takes no GPU memory. */
MOEJIT_API moejit_status moejit_importer_run(const moejit_importer* importer, const moejit_source* source,
                                             const moejit_args* layer, struct CUstream_st* stream);

/* Waits for the stream, and fails if this importer has ever met values that it could not convert exactly. Such weights
 * also get NaN scales. */
MOEJIT_API moejit_status moejit_importer_finish(const moejit_importer* importer, struct CUstream_st* stream);

static inline moejit_source moejit_default_source(void) {
  moejit_source source;
  memset(&source, 0, sizeof source);
  source.struct_size = sizeof source;
  return source;
}

/* The size of a contiguous tensor, as moejit_importer_describe gives them; 0 for an absent one. */
MOEJIT_API size_t moejit_tensor_bytes(const moejit_tensor* tensor);

#ifdef __cplusplus
}
#endif

#endif
