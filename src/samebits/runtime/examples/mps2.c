/* Start-up code for Arm's MPS2 and MPS3 boards, which print and exit through semihosting. */
#include <stdint.h>

enum { SYS_WRITE0 = 0x04, SYS_EXIT_EXTENDED = 0x20, APPLICATION_EXIT = 0x20026, FAULTED = 100 };

extern uint32_t stack_top[], data_start[], data_end[], data_in_flash[], bss_end[];
int main(void);

static void semihost(uint32_t operation, const void *argument) {
  register uint32_t r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

void board_print(const char *text) { semihost(SYS_WRITE0, text); }

static void leave(int status) {
  const uint32_t reason[] = {APPLICATION_EXIT, (uint32_t)status};
  for (;;) semihost(SYS_EXIT_EXTENDED, reason);
}

static void fault(void) { leave(FAULTED); }

void reset(void) {
  *(volatile uint32_t *)0xe000ed88 |= 0xfu << 20; /* CPACR: turn on the FPU and MVE */
  __asm__ volatile("dsb\n\tisb" : : : "memory");
  const uint32_t *from = data_in_flash;
  for (uint32_t *word = data_start; word < bss_end; ++word) *word = word < data_end ? *from++ : 0;
  leave(main());
}

__attribute__((section(".vectors"), used)) static const struct {
  uint32_t *stack;
  void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
