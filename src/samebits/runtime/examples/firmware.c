/* Checks each model's bits on a microcontroller. `samebits compile` links this with mps2.c as
 * firmware.elf, and measures that. To run it (for Cortex-M55, with -M mps3-an547):
 *
 *   qemu-system-arm -M mps2-an386 -nographic -semihosting -kernel examples/firmware.elf */
#include "samebits_models.h"

void board_print(const char *text);

static unsigned char arena[SAMEBITS_MAX_ARENA_SIZE];

int main(void) {
  const samebits_options options = {arena, sizeof arena, 0, NULL, NULL};
  int failures = 0;
  for (int at = 0; at < samebits_model_count(); ++at) {
    const samebits_model *model = samebits_model_at(at);
    samebits_instance *net;
    samebits_status status = samebits_create(model, &options, &net);
    /* An application would now fill samebits_input_data(net, 0), call samebits_run(net), and read
     * samebits_output_data(net, 0). */
    if (status == SAMEBITS_OK) status = samebits_self_test(net);
    samebits_destroy(net);
    board_print(samebits_model_name(model));
    board_print(": ");
    board_print(status == SAMEBITS_OK ? "same bits" : samebits_status_text(status));
    board_print("\n");
    failures += status != SAMEBITS_OK;
  }
  return failures;
}
