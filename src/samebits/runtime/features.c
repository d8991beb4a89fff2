/* Which instruction sets this processor has. The SB_DETECT macros in config.h are generated from
 * each `Isa.detect` in codegen/cpu/isa.py, and use the names that are defined here. */
#include <stddef.h>
#include <stdint.h>

#include "config.h"

#if defined(SB_DETECT_X86_64) && defined(__x86_64__)
#include <cpuid.h>
#define HAS(word, bits) (((word) & (bits)) == (bits))

uint32_t sb_cpu_features(void) {
  struct {
    unsigned a, b, c, d;
  } leaf1 = {0, 0, 0, 0}, leaf7 = leaf1, leaf7_1 = leaf1;
  __get_cpuid(1, &leaf1.a, &leaf1.b, &leaf1.c, &leaf1.d);
  __get_cpuid_count(7, 0, &leaf7.a, &leaf7.b, &leaf7.c, &leaf7.d); /* `a` is the last subleaf */
  if (leaf7.a >= 1) __get_cpuid_count(7, 1, &leaf7_1.a, &leaf7_1.b, &leaf7_1.c, &leaf7_1.d);
  unsigned saved = 0; /* which registers the operating system saves */
  if (leaf1.c & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return SB_DETECT_X86_64;
}
#elif defined(SB_DETECT_AARCH64) && defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define HAS(word, bit, apple_name) (getauxval(word) >> (bit) & 1)

uint32_t sb_cpu_features(void) { return SB_DETECT_AARCH64; }
#elif defined(SB_DETECT_AARCH64) && defined(__aarch64__) && defined(__APPLE__)
int sysctlbyname(const char *name, void *value, size_t *size, void *new_value, size_t new_size);
#define HAS(word, bit, apple_name) is_set("hw.optional.arm." apple_name)

static int is_set(const char *name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

uint32_t sb_cpu_features(void) { return SB_DETECT_AARCH64; }
#else
uint32_t sb_cpu_features(void) { return 0; }
#endif
