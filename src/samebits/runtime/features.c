/* What this processor can do. The bits match `Isa.features` in codegen/cpu/isa.py. */
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { AVX2 = 1, AVX512 = 2, AVX512_VNNI = 4, AVX_VNNI = 8 };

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
  uint32_t found = AVX2;
  if (has_all(saved, 0xe6) && has_all(b, wide)) {
    found |= AVX512 | (has_all(c, bit_AVX512VNNI) ? AVX512_VNNI : 0);
  }
  if (a < 1) return found; /* the last subleaf */
  __cpuid_count(7, 1, a, b, c, d);
  return found | (has_all(a, bit_AVXVNNI) ? AVX_VNNI : 0);
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

enum { DOTPROD = 1, I8MM = 2 };

uint32_t sb_cpu_features(void) {
  if (!(getauxval(AT_HWCAP) >> 20 & 1)) return 0;
  return DOTPROD | (getauxval(AT_HWCAP2) >> 13 & 1 ? I8MM : 0);
}
#elif defined(__aarch64__) && defined(__APPLE__)
int sysctlbyname(const char *name, void *value, size_t *size, void *new_value, size_t new_size);

enum { DOTPROD = 1, I8MM = 2 };

static int has(const char *feature) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(feature, &value, &size, NULL, 0) == 0 && value;
}

uint32_t sb_cpu_features(void) {
  if (!has("hw.optional.arm.FEAT_DotProd")) return 0;
  return DOTPROD | (has("hw.optional.arm.FEAT_I8MM") ? I8MM : 0);
}
#else
uint32_t sb_cpu_features(void) { return 0; }
#endif
