/* The examples' data: a bf16 model so plain that its output is known. Every input is 1 and every gate and up row sums
 * to 1, so each activation is silu(1). Each down row of expert e sums to e + 1. */
#ifndef TOY_MODEL_H
#define TOY_MODEL_H

#include <cuda_runtime_api.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXPERTS = 8, TOP_K = 2, HIDDEN = 256, INTERMEDIATE = 128, TOKENS = 16 };

static inline void check_cuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
  exit(EXIT_FAILURE);
}

/* It lasts until the program ends. */
static inline void* gpu_memory(size_t bytes) {
  void* memory;
  check_cuda(cudaMalloc(&memory, bytes));
  return memory;
}

/* A bf16 is the upper half of a float. */
static inline void* gpu_bf16(int count, float (*value_at)(int)) {
  static uint16_t values[EXPERTS * 2 * INTERMEDIATE * HIDDEN];
  for (int i = 0; i < count; ++i) {
    const float value = value_at(i);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    values[i] = (uint16_t)(bits >> 16);
  }
  void* memory = gpu_memory(count * sizeof *values);
  check_cuda(cudaMemcpy(memory, values, count * sizeof *values, cudaMemcpyHostToDevice));
  return memory;
}

static inline float input_at(int i) { return (void)i, 1.0F; }
static inline float gate_up_at(int i) { return (void)i, 1.0F / (float)HIDDEN; }

static inline float down_at(int i) {
  const int expert = i / (HIDDEN * INTERMEDIATE);
  return (float)(expert + 1) / (float)INTERMEDIATE;
}

/* Token t likes experts t and t + 1 best, and equally. */
static inline float logit_at(int i) {
  const int token = i / EXPERTS;
  const int expert = i % EXPERTS;
  return expert == token % EXPERTS || expert == (token + 1) % EXPERTS ? 1.0F : 0.0F;
}

typedef struct ToyModel {
  void *input, *logits, *gate_up, *down, *output;
} ToyModel;

static inline ToyModel toy_model(void) {
  const ToyModel model = {gpu_bf16(TOKENS * HIDDEN, input_at), gpu_bf16(TOKENS * EXPERTS, logit_at),
                          gpu_bf16(EXPERTS * 2 * INTERMEDIATE * HIDDEN, gate_up_at),
                          gpu_bf16(EXPERTS * HIDDEN * INTERMEDIATE, down_at),
                          gpu_memory(sizeof(uint16_t) * TOKENS * HIDDEN)};
  return model;
}

/* Waits for the GPU. Returns an exit status. */
static inline int check_output(const ToyModel* model) {
  uint16_t output[TOKENS * HIDDEN];
  check_cuda(cudaDeviceSynchronize());
  check_cuda(cudaMemcpy(output, model->output, sizeof output, cudaMemcpyDeviceToHost));
  for (int i = 0; i < TOKENS * HIDDEN; ++i) {
    const int token = i / HIDDEN;
    const float expected = 0.5F * (float)(token % EXPERTS + (token + 1) % EXPERTS + 2) / (1.0F + expf(-1.0F));
    const uint32_t bits = (uint32_t)output[i] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    if (!(fabsf(value - expected) <= 0.01F * expected)) {
      fprintf(stderr, "Token %d has %g where %g is right\n", token, value, expected);
      return EXIT_FAILURE;
    }
  }
  printf("All %d tokens are right\n", TOKENS);
  return EXIT_SUCCESS;
}

#endif
