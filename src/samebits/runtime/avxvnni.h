/* AVX2 and VNNI's products at the same width. avx512.h says what these two functions do. */
#ifndef SAMEBITS_AVXVNNI_H
#define SAMEBITS_AVXVNNI_H

#include "avx2.h"

SB_INLINE sb_i32x8 sb_dot4_i32x8(sb_i32x8 total, sb_i32x8 x, sb_i32x8 weights) {
  return (sb_i32x8)_mm256_dpbusd_avx_epi32((__m256i)total, (__m256i)x, (__m256i)weights);
}

SB_INLINE sb_i32x8 sb_interleave4_i32x8(sb_i8x8 a, sb_i8x8 b, sb_i8x8 c, sb_i8x8 d) {
  return (sb_i32x8)SB_ZIP8((sb_i16x8)SB_ZIP8(a, b), (sb_i16x8)SB_ZIP8(c, d));
}

#endif
