/* Stands in for the compiler's header, so that AVX-512 code can be tested on any x86 processor. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

#define SB_KEEP_IN_ORDER(sum)
#define SB_MULTIPLY_EVEN(product, a, b) product = _mm512_mul_epi32(a, b)

/* What SIMDe 0.7 lacks or gets wrong. */
#define __mmask32 simde__mmask32
#undef _MM_FROUND_NO_EXC
#define _MM_FROUND_NO_EXC 8
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define EMULATED(type, lanes) type __attribute__((vector_size(lanes * sizeof(type))))
#define WIDENED(x, from, to) ((__m512i) __builtin_convertvector((from)(x), to))
#define _mm512_cvtepi8_epi32(x) WIDENED(x, EMULATED(int8_t, 16), EMULATED(int32_t, 16))
#define _mm512_cvtps_epi32(x) \
  WIDENED(__builtin_elementwise_roundeven(x), EMULATED(float, 16), EMULATED(int32_t, 16))
#define _mm512_cvtph_ps(x) __builtin_convertvector((EMULATED(_Float16, 16))(x), EMULATED(float, 16))
#define _mm512_cvtps_ph(x, mode) __builtin_convertvector(x, EMULATED(_Float16, 16))
#define QUARTER(at, n) at + (n & 3), at + (n >> 2 & 3), at + (n >> 4 & 3), at + (n >> 6)
#define _mm512_shuffle_epi32(x, n)                                                             \
  ((__m512i)__builtin_shufflevector((EMULATED(int32_t, 16))(x), (EMULATED(int32_t, 16))(x),    \
                                    QUARTER(0, n), QUARTER(4, n), QUARTER(8, n), QUARTER(12, n)))
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps __builtin_elementwise_fma
#undef _mm512_roundscale_ps
#define _mm512_roundscale_ps(x, mode)                                         \
  (((mode) & 3) == _MM_FROUND_TO_NEG_INF   ? __builtin_elementwise_floor(x)   \
   : ((mode) & 3) == _MM_FROUND_TO_POS_INF ? __builtin_elementwise_ceil(x)    \
                                           : __builtin_elementwise_roundeven(x))
#undef _mm512_scalef_ps
#define DOUBLES(x) __builtin_convertvector((EMULATED(float, 16))(x), EMULATED(double, 16))
#define TWO_TO_THE(n) \
  (EMULATED(double, 16))((EMULATED(uint64_t, 16))(DOUBLES(n) + (0x1p52 + 1023)) << 52)
#define _mm512_scalef_ps(x, n) \
  __builtin_convertvector(DOUBLES(x) * TWO_TO_THE(n), EMULATED(float, 16))

/* Towards zero is the only mode in use. A long double holds these sums exactly. */
static inline __m512 fma_towards_zero(__m512 a, __m512 b, __m512 c) {
  EMULATED(float, 16) rounded;
  EMULATED(int32_t, 16) is_beyond;
  for (int at = 0; at < 16; ++at) {
    const long double exact = (long double)a[at] * b[at] + c[at];
    rounded[at] = (float)exact;
    is_beyond[at] = __builtin_fabsf(rounded[at]) > __builtin_fabsl(exact);
  }
  return (__m512)((EMULATED(int32_t, 16))rounded - is_beyond);
}
#define _mm512_fmadd_round_ps(a, b, c, mode) fma_towards_zero(a, b, c)
