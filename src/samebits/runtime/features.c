/* What this processor can do. The bits match `Isa.features` in codegen/cpu/isa.py. */
#include <stdint.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { AVX2 = 1, AVX512 = 2, AVX512_VNNI = 4 };

static int has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

uint32_t sb_cpu_features(void) {
  unsigned a, b, c, d, saved;
  __cpuid(1, a, b, c, d);
  if (!has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE)) return 0;
  /* The operating system must also save the wider registers. */
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has_all(saved, 0x06) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
  if (!has_all(b, bit_AVX2 | bit_BMI | bit_BMI2)) return 0;
  const uint32_t wide = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
  if (!has_all(saved, 0xe6) || !has_all(b, wide)) return AVX2;
  return AVX2 | AVX512 | (has_all(c, bit_AVX512VNNI) ? AVX512_VNNI : 0);
}
#else
uint32_t sb_cpu_features(void) { return 0; }
#endif
