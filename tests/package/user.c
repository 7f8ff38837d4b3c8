/* A C program that has only moejit's header and library, and no GPU in sight. */
#include <moejit/moejit.h>
#include <stdio.h>

int main(void) {
  moejit_spec spec = moejit_default_spec();
  spec.experts = spec.hidden = spec.intermediate = 8;
  spec.top_k = 2;
  moejit_plan* plan;
  const moejit_status status = moejit_plan_create(&spec, NULL, &plan);
  printf("moejit %s: %s\n", moejit_version(), moejit_last_error());
  return status == MOEJIT_NO_DRIVER ? 0 : 1;
}
