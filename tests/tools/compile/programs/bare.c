/* Runs each model on the inputs in `given`, without a C library, and prints one line for each, in
 * hex: the timer's ticks, the outputs, the self-test's status and the stack that was used. */
#include "board.h"
#include "samebits_models.h"

extern const unsigned char given[];
static unsigned char arena[SAMEBITS_MAX_ARENA_SIZE];

int main(void) {
  const samebits_options options = {arena, sizeof arena, 0, NULL, NULL};
  const unsigned char *next = given;
  for (int index = 0; index < samebits_model_count(); ++index) {
    const samebits_model *model = samebits_model_at(index);
    samebits_instance *net;
    if (samebits_create(model, &options, &net)) return 1;
    for (int at = 0; at < samebits_input_count(model); ++at) {
      const size_t size = samebits_input(model, at)->byte_size;
      if (samebits_set_input(net, at, next, size)) return 1;
      next += size;
    }
    start_measuring();
    if (samebits_run(net)) return 1;
    print_hex(ticks(), 8, " ");
    for (int at = 0; at < samebits_output_count(model); ++at) {
      const unsigned char *data = samebits_output_data(net, at);
      for (size_t byte = 0; byte < samebits_output(model, at)->byte_size; ++byte) {
        print_hex(data[byte], 2, "");
      }
    }
    board_print(" ");
    print_hex((unsigned)samebits_self_test(net), 2, " ");
    print_hex(stack_used(), 8, "\n");
  }
  return 0;
}
