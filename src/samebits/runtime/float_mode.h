/* Other libraries in the process may have turned on flush-to-zero or changed the rounding mode.
 * Every thread that runs kernels first selects IEEE 754 behaviour. */
#ifndef SAMEBITS_FLOAT_MODE_H
#define SAMEBITS_FLOAT_MODE_H

#include <stdint.h>

#if defined(__SSE2__)
typedef uint32_t sb_float_mode;
#define SB_IEEE_MODE 0x1f80 /* MXCSR: exceptions masked, round to nearest, denormals kept */
static inline sb_float_mode sb_swap_float_mode(sb_float_mode mode) {
  sb_float_mode before;
  __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(before) : "m"(mode) : "memory");
  return before;
}
#elif defined(__aarch64__)
typedef uint64_t sb_float_mode;
#define SB_IEEE_MODE 0
static inline sb_float_mode sb_swap_float_mode(sb_float_mode mode) {
  sb_float_mode before;
  __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
  return before;
}
#elif defined(__arm__) && defined(__ARM_FP)
typedef uint32_t sb_float_mode;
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
typedef uintptr_t sb_float_mode;
#define SB_IEEE_MODE 0
static inline sb_float_mode sb_swap_float_mode(sb_float_mode mode) {
  __asm__ volatile("fsrm %0, %0" : "+r"(mode) : : "memory");
  return mode;
}
#elif defined(__hexagon__)
typedef uint32_t sb_float_mode;
#define SB_IEEE_MODE 0
static inline sb_float_mode sb_swap_float_mode(sb_float_mode mode) {
  const uint32_t fields = 0x3ec00000; /* of USR: the rounding direction and the float traps */
  uint32_t before;
  __asm__ volatile("%0 = usr" : "=r"(before) : : "memory");
  __asm__ volatile("usr = %0" : : "r"((before & ~fields) | (mode & fields)) : "memory");
  return before;
}
#elif __STDC_HOSTED__ && defined(__unix__) && !defined(__wasm__)
#include <fenv.h>
typedef struct {
  int is_saved;
  fenv_t saved;
} sb_float_mode;
#define SB_IEEE_MODE ((sb_float_mode){0})
static inline sb_float_mode sb_swap_float_mode(sb_float_mode mode) {
  sb_float_mode before;
  before.is_saved = fegetenv(&before.saved) == 0;
  fesetenv(mode.is_saved ? &mode.saved : FE_DFL_ENV);
  return before;
}
#else /* such as WebAssembly or floats in software, which have one mode */
typedef int sb_float_mode;
#define SB_IEEE_MODE 0
static inline sb_float_mode sb_swap_float_mode(sb_float_mode mode) { return mode; }
#endif

#endif
