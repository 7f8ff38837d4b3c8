// Captures the layer in a CUDA graph and replays it. No warm-up call is needed: the plan has loaded everything.
#include "toy_layer.hpp"

int main() try {
  const moejit::Plan plan(toy_spec, {.max_tokens = TOKENS});
  const ToyModel model = toy_model();
  const moejit::Args args = toy_args(model, plan);

  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamCreate(&stream));
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  plan.run(args, stream);
  check_cuda(cudaStreamEndCapture(stream, &graph));

  cudaGraphExec_t executable = nullptr;
  check_cuda(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  for (int replay = 0; replay < 3; ++replay) check_cuda(cudaGraphLaunch(executable, stream));
  const int status = check_output(&model);

  check_cuda(cudaGraphExecDestroy(executable));
  check_cuda(cudaGraphDestroy(graph));
  check_cuda(cudaStreamDestroy(stream));
  return status;
} catch (const moejit::Error& error) {
  fprintf(stderr, "moejit: %s\n", error.what());
  return EXIT_FAILURE;
}
