/* Model 0 takes a and b, both 1..2 x 0..20 x 3, and its second output is every other row of their
 * sum. Model 1 takes past (0..8) and a mask (2..10) that must be two longer. */
#include <string.h>

#include "check.h"
#include "samebits_models.h"

static samebits_failure why;

static samebits_status resize(samebits_instance *net, int rank, const int *a, const int *b) {
  const samebits_shape shapes[] = {{rank, a}, {rank, b}};
  return samebits_resize(net, shapes, 2, &why);
}

static int blames(const char *input, int64_t value, const char *rule) {
  return strcmp(why.node, input) == 0 && why.value == value && strstr(why.rule, rule);
}

static void add(samebits_instance *net, int batch, int rows) {
  const int shape[] = {batch, rows, 3}, kept = (rows + 1) / 2;
  float x[120], half[60];
  for (int at = 0; at < 120; ++at) x[at] = (float)at;
  CHECK(resize(net, 3, shape, shape) == SAMEBITS_OK && !why.node);
  const size_t size = samebits_current_input(net, 1)->byte_size;
  CHECK(size == (size_t)(batch * rows * 3) * sizeof(float));
  CHECK(samebits_set_input(net, 0, x, size + 4) == SAMEBITS_WRONG_SIZE);
  CHECK(!samebits_set_input(net, 0, x, size) && !samebits_set_input(net, 1, x, size));
  CHECK(!samebits_run(net));
  const samebits_tensor *y = samebits_current_output(net, 1);
  CHECK(y->shape[0] == batch && y->shape[1] == kept && y->shape[2] == 3);
  CHECK(!samebits_get_output(net, 1, half, y->byte_size));
  for (int at = 0; at < batch * kept * 3; ++at)
    CHECK(half[at] == 2 * x[(at / 3 / kept * rows + at / 3 % kept * 2) * 3 + at % 3]);
}

int main(void) {
  const samebits_model *model = samebits_model_at(0);
  samebits_instance *net;
  CHECK(!samebits_create(model, NULL, &net));
  CHECK(samebits_input(model, 1)->shape[1] == 20 && samebits_smallest_shape(model, 1)[1] == 0);
  CHECK(samebits_current_output(net, 1)->shape[1] == 10 && !samebits_current_output(net, 2));
  const void *output = samebits_output_data(net, 1);
  for (int rows = 20; rows >= 0; --rows) add(net, 2, rows), add(net, 1, rows);
  CHECK(samebits_output_data(net, 1) == output);

  const int five[] = {1, 5, 3}, six[] = {1, 6, 3}, long_one[] = {1, 21, 3}, wide[] = {1, 5, 4};
  add(net, 1, 7);
  CHECK(resize(net, 3, five, six) == SAMEBITS_BAD_SHAPE && blames("b", 6, "equal axis 1 of 'a'"));
  CHECK(resize(net, 3, long_one, long_one) && blames("a", 21, "axis 1 must be from 0 to 20"));
  CHECK(resize(net, 3, five, wide) && blames("b", 4, "axis 2 must be 3"));
  CHECK(resize(net, 2, five, five) && blames("a", 2, "rank"));
  CHECK(resize(net, 3, five, NULL) == SAMEBITS_NULL_POINTER);
  CHECK(samebits_resize(net, NULL, 0, NULL) == SAMEBITS_BAD_INDEX);
  CHECK(!samebits_self_test(net) && samebits_current_input(net, 0)->shape[1] == 7);
  samebits_destroy(net);

  CHECK(!samebits_create(samebits_model_at(1), NULL, &net) && !samebits_self_test(net));
  for (int past = 0; past <= 8; ++past) {
    for (int mask = 2; mask <= 10; ++mask) {
      if (resize(net, 1, &past, &mask) == SAMEBITS_OK) {
        CHECK(mask == past + 2 && samebits_current_output(net, 0)->shape[0] == mask);
      } else {
        CHECK(mask != past + 2 && blames("mask", mask, "axis 0 of 'past' and axis 0 of 'mask'"));
      }
      CHECK(!samebits_run(net));
    }
  }
  samebits_destroy(net);
  return 0;
}
