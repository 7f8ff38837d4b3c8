// How the C++ examples describe the toy model to moejit.
#pragma once

#include <moejit/moejit.hpp>

#include "toy_model.h"

inline constexpr moejit::Spec toy_spec{
    .experts = EXPERTS, .top_k = TOP_K, .hidden = HIDDEN, .intermediate = INTERMEDIATE, .dtype = moejit::DType::bf16};

inline moejit::Args toy_args(const ToyModel& model, const moejit::Plan& plan) {
  moejit::Args args;
  args.input = moejit::tensor(model.input, toy_spec.dtype, {TOKENS, HIDDEN});
  args.logits = moejit::tensor(model.logits, toy_spec.dtype, {TOKENS, EXPERTS});
  args.gate_up = moejit::tensor(model.gate_up, toy_spec.dtype, {EXPERTS, 2 * INTERMEDIATE, HIDDEN});
  args.down = moejit::tensor(model.down, toy_spec.dtype, {EXPERTS, HIDDEN, INTERMEDIATE});
  args.output = moejit::tensor(model.output, toy_spec.dtype, {TOKENS, HIDDEN});
  args.workspace_bytes = plan.workspace_bytes();
  args.workspace = gpu_memory(args.workspace_bytes);
  return args;
}
