/* Runs one MoE layer through the C ABI. */
#include <moejit/moejit.h>

#include "toy_model.h"

static void check(moejit_status status) {
  if (status == MOEJIT_OK) return;
  fprintf(stderr, "moejit: %s\n", moejit_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  moejit_spec spec = moejit_default_spec();
  spec.experts = EXPERTS;
  spec.top_k = TOP_K;
  spec.hidden = HIDDEN;
  spec.intermediate = INTERMEDIATE;
  spec.dtype = MOEJIT_BF16;
  moejit_options options = moejit_default_options();
  options.max_tokens = TOKENS;
  moejit_plan* plan;
  check(moejit_plan_create(&spec, &options, &plan));

  const ToyModel model = toy_model();
  const int gpu = 0;
  moejit_args args = moejit_default_args();
  args.input = moejit_contiguous(model.input, MOEJIT_BF16, gpu, 2, (int64_t[]){TOKENS, HIDDEN});
  args.logits = moejit_contiguous(model.logits, MOEJIT_BF16, gpu, 2, (int64_t[]){TOKENS, EXPERTS});
  args.gate_up = moejit_contiguous(model.gate_up, MOEJIT_BF16, gpu, 3, (int64_t[]){EXPERTS, 2 * INTERMEDIATE, HIDDEN});
  args.down = moejit_contiguous(model.down, MOEJIT_BF16, gpu, 3, (int64_t[]){EXPERTS, HIDDEN, INTERMEDIATE});
  args.output = moejit_contiguous(model.output, MOEJIT_BF16, gpu, 2, (int64_t[]){TOKENS, HIDDEN});
  check(moejit_plan_workspace_bytes(plan, TOKENS, &args.workspace_bytes));
  args.workspace = gpu_memory(args.workspace_bytes);

  check(moejit_plan_run(plan, &args, cudaStreamPerThread));
  const int status = check_output(&model);
  moejit_plan_destroy(plan);
  return status;
}
