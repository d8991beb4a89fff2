/* Runs each model on the inputs in `given`, without a C library, and prints one line for each, in
 * hex: the timer's ticks, the outputs, the self-test's status and the stack that was used. */
#include "samebits_models.h"

extern const unsigned char given[];
void board_print(const char *text);

#if defined(__arm__)
extern unsigned stack_top[];
#define STACK_BOTTOM ((volatile unsigned *)0x20000000)
#define SYSTICK ((volatile unsigned *)0xe000e010)
enum { PAINT = 0x5a5a5a5a };

static void start_measuring(void) {
  volatile unsigned *in_use;
  __asm__ volatile("mov %0, sp" : "=r"(in_use));
  for (volatile unsigned *word = STACK_BOTTOM; word < in_use; ++word) *word = PAINT;
  SYSTICK[1] = 0xffffff, SYSTICK[2] = 0, SYSTICK[0] = 5;
  /* Round towards zero and flush denormals, as a careless neighbour might have asked. */
  __asm__ volatile("vmsr fpscr, %0" : : "r"(0x01c40000));
}
static unsigned ticks(void) { return -SYSTICK[2] & 0xffffff; }
static unsigned stack_used(void) {
  volatile unsigned *word = STACK_BOTTOM;
  while (*word == PAINT) ++word;
  return (unsigned)(stack_top - word) * 4;
}
#else
static void start_measuring(void) {
#if defined(__hexagon__)
  __asm__ volatile("usr = %0" : : "r"(1 << 22)); /* round towards zero */
#endif
}
static unsigned ticks(void) { return 0; }
static unsigned stack_used(void) { return 0; }
#endif

static void print_hex(unsigned value, int digits, const char *after) {
  char text[9] = {0};
  while (digits--) text[digits] = "0123456789abcdef"[value % 16], value /= 16;
  board_print(text);
  board_print(after);
}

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
