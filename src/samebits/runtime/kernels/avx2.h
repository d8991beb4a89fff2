/* AVX2, with FMA and F16C. */
#ifndef SAMEBITS_AVX2_H
#define SAMEBITS_AVX2_H

#include <immintrin.h>

#include "vector.h"

#define SB_ROUND(name, mode)                              \
  SB_INLINE sb_f32x8 sb_##name##_f32x8(sb_f32x8 x) {      \
    return _mm256_round_ps(x, mode | _MM_FROUND_NO_EXC);  \
  }
SB_ROUND(rint, _MM_FROUND_TO_NEAREST_INT)
SB_ROUND(floor, _MM_FROUND_TO_NEG_INF)
SB_ROUND(ceil, _MM_FROUND_TO_POS_INF)

SB_INLINE sb_f32x8 sb_fma_f32x8(sb_f32x8 a, sb_f32x8 b, sb_f32x8 c) {
  return _mm256_fmadd_ps(a, b, c);
}
SB_INLINE sb_f32x8 sb_sqrt_f32x8(sb_f32x8 x) { return _mm256_sqrt_ps(x); }
SB_INLINE sb_i32x8 sb_nearest_i32x8(sb_f32x8 x) { return (sb_i32x8)_mm256_cvtps_epi32(x); }
SB_INLINE sb_f32x8 sb_cast_f16_to_f32x8(sb_u16x8 x) { return _mm256_cvtph_ps((__m128i)x); }
SB_INLINE sb_u16x8 sb_cast_f32_to_f16x8(sb_f32x8 x) {
  return (sb_u16x8)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

SB_INLINE sb_i32x8 sb_mul_high_i32x8(sb_i32x8 a, sb_i32x8 b) {
  const __m256i x = (__m256i)a, y = (__m256i)b;
  __m256i even, odd;
  SB_MULTIPLY_EVEN(even, x, y);
  SB_MULTIPLY_EVEN(odd, _mm256_shuffle_epi32(x, 0xf5), _mm256_shuffle_epi32(y, 0xf5));
  return (sb_i32x8)_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa);
}

/* Adds to each lane the two products of its int16 halves. vpmaddubsw would do twice as many, but
 * it clips each pair of products to 16 bits. */
SB_INLINE sb_i32x8 sb_dot2_i32x8(sb_i32x8 total, sb_i32x8 x, sb_i32x8 weights) {
#ifdef __AVXVNNI__ /* clang splits the intrinsic into the two instructions below */
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(total) : "x"(x), "x"(weights));
#else
  total = (sb_i32x8)_mm256_add_epi32((__m256i)total,
                                     _mm256_madd_epi16((__m256i)x, (__m256i)weights));
  SB_KEEP_IN_ORDER(total);
#endif
  return total;
}

/* The same in two operations, which the compiler must leave in the order that they are written. */
SB_INLINE sb_i32x8 sb_pairs_i32x8(sb_i32x8 x, sb_i32x8 weights) {
  sb_i32x8 products;
  __asm__ volatile("vpmaddwd %2, %1, %0" : "=x"(products) : "x"(x), "x"(weights));
  return products;
}
SB_INLINE sb_i32x8 sb_in_order_i32x8(sb_i32x8 sum) {
  __asm__ volatile("" : "+x"(sum));
  return sum;
}

/* Adds to each int16 of `total` two products of bytes: unsigned in `a`, signed in `b`. The caller
 * must know that they fit. */
SB_INLINE sb_i32x8 sb_short_dot4_i32x8(sb_i32x8 total, sb_i32x8 a, sb_i32x8 b) {
  __m256i sum = _mm256_add_epi16((__m256i)total, _mm256_maddubs_epi16((__m256i)a, (__m256i)b));
  SB_KEEP_IN_ORDER(sum);
  return (sb_i32x8)sum;
}

/* The two int8 in each lane, as two int16. */
SB_INLINE sb_i32x8 sb_widen_pairs_i32x8(sb_i16x8 pairs) {
  return (sb_i32x8)_mm256_cvtepi8_epi16((__m128i)pairs);
}

#define SB_ZIP8(a, b) \
  __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15)

/* Lane i holds a[i] and then b[i], as int16. */
SB_INLINE sb_i32x8 sb_interleave2_i32x8(sb_i8x8 a, sb_i8x8 b) {
  return sb_widen_pairs_i32x8((sb_i16x8)SB_ZIP8(a, b));
}

/* The operands end to end, saturated to int8. The instructions pack each half on its own. */
SB_INLINE sb_i8x32 sb_pack_i8x32(sb_i32x8 a, sb_i32x8 b, sb_i32x8 c, sb_i32x8 d) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b),
                                           _mm256_packs_epi32((__m256i)c, (__m256i)d));
  return (sb_i8x32)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
/* The same, with a constant added first. A rectifier's is -128, which takes one operation. */
SB_INLINE sb_i8x32 sb_offset_pack_i8x32(sb_i32x8 a, sb_i32x8 b, sb_i32x8 c, sb_i32x8 d, int16_t n) {
  const __m256i low = _mm256_packs_epi32((__m256i)a, (__m256i)b), offset = _mm256_set1_epi16(n);
  const __m256i high = _mm256_packs_epi32((__m256i)c, (__m256i)d);
  const __m256i bytes =
      n == -128
          ? _mm256_xor_si256(_mm256_packus_epi16(low, high), _mm256_set1_epi8(-128))
          : _mm256_packs_epi16(_mm256_adds_epi16(low, offset), _mm256_adds_epi16(high, offset));
  return (sb_i8x32)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
SB_INLINE sb_i8x16 sb_pack_i8x16(sb_i32x8 a, sb_i32x8 b) {
  const __m256i halves = _mm256_packs_epi32((__m256i)a, (__m256i)b);
  const __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  return (sb_i8x16)_mm_shuffle_epi32(bytes, _MM_SHUFFLE(3, 1, 2, 0));
}
SB_INLINE sb_i8x8 sb_pack_i8x8(sb_i32x8 a) {
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)a), _mm256_extracti128_si256((__m256i)a, 1));
  const sb_i8x16 bytes = (sb_i8x16)_mm_packs_epi16(halves, halves);
  return __builtin_shufflevector(bytes, bytes, SB_FIRST8);
}

/* table[x + 128]. A shuffle looks up 16 entries by the low four bits, and the others choose. */
SB_INLINE __m256i sb_table_part(const int8_t *table, __m256i low, __m256i x, int part) {
  const __m128i *rows = (const __m128i *)table + 4 * part;
#define SB_ROW(n) _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(rows + n)), low)
  const __m256i bit4 = _mm256_slli_epi16(x, 3), bit5 = _mm256_slli_epi16(x, 2);
  return _mm256_blendv_epi8(_mm256_blendv_epi8(SB_ROW(0), SB_ROW(1), bit4),
                            _mm256_blendv_epi8(SB_ROW(2), SB_ROW(3), bit4), bit5);
}
SB_INLINE sb_i8x32 sb_table_i8x32(const int8_t *table, sb_i8x32 bytes) {
  const __m256i x = (__m256i)bytes, low = (__m256i)(bytes & 15), bit6 = _mm256_slli_epi16(x, 1);
#define SB_PART(n) sb_table_part(table, low, x, n)
  return (sb_i8x32)_mm256_blendv_epi8(_mm256_blendv_epi8(SB_PART(2), SB_PART(3), bit6),
                                      _mm256_blendv_epi8(SB_PART(0), SB_PART(1), bit6), x);
}
SB_NARROWER_TABLE(16, 32)
SB_NARROWER_TABLE(8, 16)

#endif
