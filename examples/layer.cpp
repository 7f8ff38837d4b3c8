// Runs one MoE layer through the C++ wrapper. Run it twice: the second time nothing is compiled or tuned.
#include "toy_layer.hpp"

int main() try {
  const moejit::Plan plan(toy_spec, {.max_tokens = TOKENS});
  const moejit::Stats stats = plan.stats();
  printf("%d kernels compiled, %d cached, %d token ranges tuned, in %.3f s\n", stats.compiled, stats.cached,
         stats.tuned, stats.seconds);

  const ToyModel model = toy_model();
  plan.run(toy_args(model, plan), cudaStreamPerThread);
  return check_output(&model);
} catch (const moejit::Error& error) {
  fprintf(stderr, "moejit: %s\n", error.what());
  return EXIT_FAILURE;
}
