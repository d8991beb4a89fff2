/* AVX2 and VNNI's products at the same width. avx512.h says what `sb_dot4` does. */
#ifndef SAMEBITS_AVXVNNI_H
#define SAMEBITS_AVXVNNI_H

#include "avx2.h"

SB_INLINE sb_i32x8 sb_dot4_i32x8(sb_i32x8 total, sb_i32x8 x, sb_i32x8 weights) {
  return (sb_i32x8)_mm256_dpbusd_avx_epi32((__m256i)total, (__m256i)x, (__m256i)weights);
}

SB_INLINE __m256i sb_before_zips(__m256i x) {
  x = _mm256_permutevar8x32_epi32(x, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
  SB_KEEP_IN_ORDER(x);
  return x;
}
#define SB_ZIP(a, b, bits, half) _mm256_unpack##half##_epi##bits(a, b)
#pragma GCC diagnostic ignored "-Wpsabi" /* its wide result is inlined, so it meets no ABI */
SB_INTERLEAVE4(32, __m256i, sb_before_zips, SB_ZIP)

#endif
