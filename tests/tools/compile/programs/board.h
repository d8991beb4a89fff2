/* Measuring and printing without a C library. */
void board_print(const char *text);

#if defined(__arm__)
extern unsigned stack_top[];
#define STACK_BOTTOM ((volatile unsigned *)0x20000000)
#define SYSTICK ((volatile unsigned *)0xe000e010)
enum { PAINT = 0x5a5a5a5a };

static inline void start_measuring(void) {
  volatile unsigned *in_use;
  __asm__ volatile("mov %0, sp" : "=r"(in_use));
  for (volatile unsigned *word = STACK_BOTTOM; word < in_use; ++word) *word = PAINT;
  SYSTICK[1] = 0xffffff, SYSTICK[2] = 0, SYSTICK[0] = 5;
  /* Round towards zero and flush denormals, as a careless neighbour might have asked. */
  __asm__ volatile("vmsr fpscr, %0" : : "r"(0x01c40000));
}
static inline unsigned ticks(void) { return -SYSTICK[2] & 0xffffff; }
static inline unsigned stack_used(void) {
  volatile unsigned *word = STACK_BOTTOM;
  while (*word == PAINT) ++word;
  return (unsigned)(stack_top - word) * 4;
}
#else
static inline void start_measuring(void) {
#if defined(__hexagon__)
  __asm__ volatile("usr = %0" : : "r"(1 << 22)); /* round towards zero */
#endif
}
static inline unsigned ticks(void) { return 0; }
static inline unsigned stack_used(void) { return 0; }
#endif

static inline void print_hex(unsigned value, int digits, const char *after) {
  char text[9] = {0};
  while (digits--) text[digits] = "0123456789abcdef"[value % 16], value /= 16;
  board_print(text);
  board_print(after);
}
