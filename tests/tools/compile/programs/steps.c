/* steps FILE: runs model 0 as FILE says, and prints each output in hexadecimal, or a refusal.
 *
 * A line is "reset", "test" or "again", which runs with the last shapes and inputs, or else "run"
 * and for each input its rank, its sizes, its count of bytes and those in hexadecimal. */
#include <string.h>

#include "check.h"
#include "samebits.h"
#ifdef WITH_GPU
#include "samebits_gpu.h"
#endif

enum { MAX_INPUTS = 4, MAX_RANK = 4, MAX_BYTES = 1 << 14 };

static int read_inputs(samebits_instance *net, int count, FILE *file) {
  static unsigned char data[MAX_INPUTS][MAX_BYTES];
  int sizes[MAX_INPUTS][MAX_RANK], bytes[MAX_INPUTS];
  samebits_shape shapes[MAX_INPUTS];
  for (int at = 0; at < count; ++at) {
    shapes[at].sizes = sizes[at];
    CHECK(fscanf(file, "%d", &shapes[at].rank) == 1);
    for (int n = 0; n < shapes[at].rank; ++n) CHECK(fscanf(file, "%d", &sizes[at][n]) == 1);
    CHECK(fscanf(file, "%d", &bytes[at]) == 1 && bytes[at] <= MAX_BYTES);
    for (int n = 0; n < bytes[at]; ++n) CHECK(fscanf(file, "%2hhx", &data[at][n]) == 1);
  }
  samebits_failure why;
  if (samebits_resize(net, shapes, count, &why)) return !printf("refused: %s\n", why.rule);
  for (int at = 0; at < count; ++at)
    CHECK(!samebits_set_input(net, at, data[at], (size_t)bytes[at]));
  return 1;
}

static void run(samebits_instance *net, int outputs) {
  samebits_failure why;
  if (samebits_run(net)) {
    CHECK(!samebits_last_failure(net, &why));
    printf("failed: %s\n", why.rule);
    return;
  }
  for (int at = 0; at < outputs; ++at) {
    const unsigned char *data = samebits_output_data(net, at);
    for (size_t n = 0; n < samebits_current_output(net, at)->byte_size; ++n) printf("%02x", data[n]);
  }
  printf("\n");
}

int main(int count, char **arguments) {
  const samebits_model *model = samebits_model_at(0);
  FILE *file = count == 2 ? fopen(arguments[1], "r") : NULL;
  samebits_instance *net;
  samebits_options options = {0};
#ifdef WITH_GPU
  options.delegate = samebits_gpu_create(NULL);
#endif
  CHECK(file && !samebits_create(model, &options, &net));
#ifdef WITH_GPU
  CHECK(!*samebits_gpu_message(options.delegate)); /* so every kernel is on the device */
#endif
  for (char word[8]; fscanf(file, "%7s", word) == 1;) {
    if (strcmp(word, "reset") == 0) {
      CHECK(!samebits_reset(net));
    } else if (strcmp(word, "test") == 0) {
      CHECK(!samebits_self_test(net));
    } else if (strcmp(word, "again") == 0 || read_inputs(net, samebits_input_count(model), file)) {
      run(net, samebits_output_count(model));
    }
  }
  samebits_destroy(net);
  return fclose(file);
}
