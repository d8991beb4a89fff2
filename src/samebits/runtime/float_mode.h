/* Other libraries in the process may have turned on flush-to-zero or changed the rounding mode.
 * Every thread that runs kernels first selects IEEE 754 behaviour. */
#ifndef SAMEBITS_FLOAT_MODE_H
#define SAMEBITS_FLOAT_MODE_H

#include <stdint.h>

typedef uintptr_t sb_float_mode;

#if defined(__x86_64__)
#define SB_IEEE_MODE 0x1f80 /* MXCSR: exceptions masked, round to nearest, denormals kept */
static inline sb_float_mode sb_swap_float_mode(sb_float_mode mode) {
  uint32_t before, after = (uint32_t)mode;
  __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(before) : "m"(after) : "memory");
  return before;
}
#elif defined(__aarch64__)
#define SB_IEEE_MODE 0
static inline sb_float_mode sb_swap_float_mode(sb_float_mode mode) {
  sb_float_mode before;
  __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
  return before;
}
#elif defined(__arm__) && defined(__ARM_FP)
#if __ARM_ARCH_PROFILE == 'M'
#define SB_IEEE_MODE 0x40000 /* FPSCR, whose LTPSIZE field must be 4 outside a predicated loop */
#else
#define SB_IEEE_MODE 0
#endif
static inline sb_float_mode sb_swap_float_mode(sb_float_mode mode) {
  sb_float_mode before;
  __asm__ volatile("vmrs %0, fpscr\n\tvmsr fpscr, %1" : "=&r"(before) : "r"(mode) : "memory");
  return before;
}
#elif defined(__riscv_flen)
#define SB_IEEE_MODE 0
static inline sb_float_mode sb_swap_float_mode(sb_float_mode mode) {
  __asm__ volatile("fsrm %0, %0" : "+r"(mode) : : "memory");
  return mode;
}
#else
#define SB_IEEE_MODE 0
static inline sb_float_mode sb_swap_float_mode(sb_float_mode mode) { return mode; }
#endif

#endif
