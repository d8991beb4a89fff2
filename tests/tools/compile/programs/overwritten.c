/* Runs `accumulator` of tests/support/checked_models.py where its tensors share memory. */
#include "check.h"
#include "samebits.h"

int main(void) {
  const int64_t index = 1;
  const int32_t divisor = 2;
  int32_t total;
  samebits_instance *net;
  CHECK(samebits_create(samebits_model_at(0), NULL, &net) == SAMEBITS_OK);
  CHECK(samebits_set_input(net, 0, &index, sizeof index) == SAMEBITS_OK);
  CHECK(samebits_set_input(net, 1, &divisor, sizeof divisor) == SAMEBITS_OK);
  CHECK(samebits_run(net) == SAMEBITS_OK);
  CHECK(samebits_run(net) == SAMEBITS_OVERWRITTEN);
  CHECK(samebits_get_output(net, 0, &total, sizeof total) == SAMEBITS_OK && total == 41);

  CHECK(samebits_set_input(net, 0, &index, sizeof index) == SAMEBITS_OK);
  CHECK(samebits_get_output(net, 0, &total, sizeof total) == SAMEBITS_OVERWRITTEN);
  CHECK(samebits_set_input(net, 1, &divisor, 1) == SAMEBITS_WRONG_SIZE);
  CHECK(samebits_run(net) == SAMEBITS_OVERWRITTEN);
  CHECK(samebits_set_input(net, 1, &divisor, sizeof divisor) == SAMEBITS_OK);
  CHECK(samebits_self_test(net) == SAMEBITS_OK);
  CHECK(samebits_run(net) == SAMEBITS_OVERWRITTEN);

  /* A caller that holds the pointer may write through it at any time. */
  int32_t *held = samebits_input_data(net, 1);
  CHECK(samebits_set_input(net, 1, &divisor, sizeof divisor) == SAMEBITS_OK);
  for (int turn = 1; turn <= 2; ++turn) {
    CHECK(samebits_set_input(net, 0, &index, sizeof index) == SAMEBITS_OK);
    *held = divisor;
    CHECK(samebits_run(net) == SAMEBITS_OK);
    CHECK(samebits_get_output(net, 0, &total, sizeof total) == SAMEBITS_OK);
    CHECK(total == 1 + 40 * turn);
  }
  samebits_destroy(net);
  return 0;
}
