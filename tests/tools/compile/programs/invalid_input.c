/* Runs `accumulator` of tests/support/checked_models.py, on the CPU or WITH_GPU. */
#include <string.h>

#include "check.h"
#include "samebits.h"
#ifdef WITH_GPU
#include "samebits_gpu.h"
#endif

static samebits_status run(samebits_instance *net, int64_t index, int32_t divisor) {
  CHECK(samebits_set_input(net, 0, &index, sizeof index) == SAMEBITS_OK);
  CHECK(samebits_set_input(net, 1, &divisor, sizeof divisor) == SAMEBITS_OK);
  return samebits_run(net);
}

static int32_t total(const samebits_instance *net) {
  return *(const int32_t *)samebits_output_data(net, 0);
}

int main(void) {
  samebits_options options = {NULL, 0, 2, NULL, NULL};
#ifdef WITH_GPU
  options.delegate = samebits_gpu_create(NULL);
#endif
  samebits_instance *net;
  samebits_failure failure;
  CHECK(samebits_create(samebits_model_at(0), &options, &net) == SAMEBITS_OK);
  CHECK(samebits_self_test(net) == SAMEBITS_OK);
  CHECK(run(net, 1, 2) == SAMEBITS_OK && total(net) == 41);

  CHECK(run(net, 1, 0) == SAMEBITS_INVALID_INPUT);
  CHECK(samebits_last_failure(net, &failure) == SAMEBITS_OK);
  CHECK(!strcmp(failure.node, "quotient") && failure.value == 0);

  CHECK(run(net, -4294967295, 2) == SAMEBITS_INVALID_INPUT);
  CHECK(samebits_last_failure(net, &failure) == SAMEBITS_OK);
  CHECK(!strcmp(failure.node, "100% \"odd\"\\") && failure.value == -4294967295);
  CHECK(!strcmp(failure.rule, "an index must be from 0 to 2"));
  CHECK(strstr(samebits_status_text(SAMEBITS_INVALID_INPUT), "samebits_last_failure"));

  CHECK(run(net, 2, 60) == SAMEBITS_OK && total(net) == 62);
  CHECK(samebits_last_failure(net, &failure) == SAMEBITS_OK && !failure.node && !failure.rule);
  CHECK(samebits_last_failure(NULL, &failure) == SAMEBITS_NULL_POINTER);
  samebits_destroy(net);
#ifdef WITH_GPU
  samebits_gpu_destroy(options.delegate);
#endif
  return 0;
}
