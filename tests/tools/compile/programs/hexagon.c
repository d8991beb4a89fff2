/* As much of Linux on Hexagon as bare.c needs. Building musl for it would take a minute. */
enum { WRITE = 64, EXIT = 93 };

int main(void);

static void system_call(long number, long first, long second, long third) {
  register long r6 __asm__("r6") = number, r0 __asm__("r0") = first;
  register long r1 __asm__("r1") = second, r2 __asm__("r2") = third;
  __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r6), "r"(r1), "r"(r2) : "memory");
}

void board_print(const char *text) {
  long length = 0;
  while (text[length]) ++length;
  system_call(WRITE, 1, (long)text, length);
}

void _start(void) { system_call(EXIT, main(), 0, 0); }
