/* Vector types and idioms, in the extension that gcc and clang share. */
#ifndef SAMEBITS_VECTOR_H
#define SAMEBITS_VECTOR_H

#include "arithmetic.h"

/* Clang fills a vector by a cast, which it compiles far sooner than a list of the lanes. */
#if defined(__clang__)
#define SB_FILLED_TYPE(vector, type, lanes) \
  typedef type vector##_filled __attribute__((ext_vector_type(lanes)));
#define SB_SPLAT(type, lanes, x) ((type)(type##_filled)(x))
#else
#define SB_FILLED_TYPE(vector, type, lanes)
#define SB_SPLAT(type, lanes, x) ((type){SB_TIMES##lanes(x)})
#define SB_TIMES2(x) x, x
#define SB_TIMES4(x) SB_TIMES2(x), SB_TIMES2(x)
#define SB_TIMES8(x) SB_TIMES4(x), SB_TIMES4(x)
#define SB_TIMES16(x) SB_TIMES8(x), SB_TIMES8(x)
#define SB_TIMES32(x) SB_TIMES16(x), SB_TIMES16(x)
#define SB_TIMES64(x) SB_TIMES32(x), SB_TIMES32(x)
#endif

/* The second type is the vector as it lies in an array of its elements. */
#define SB_VECTOR(name, type, lanes)                                                     \
  typedef type sb_##name##x##lanes __attribute__((vector_size(lanes * sizeof(type))));   \
  typedef sb_##name##x##lanes sb_##name##x##lanes##_stored                               \
      __attribute__((aligned(sizeof(type)), may_alias));                                 \
  SB_FILLED_TYPE(sb_##name##x##lanes, type, lanes)
#define SB_VECTORS(name, type)                                                      \
  SB_VECTOR(name, type, 2) SB_VECTOR(name, type, 4) SB_VECTOR(name, type, 8)        \
  SB_VECTOR(name, type, 16) SB_VECTOR(name, type, 32) SB_VECTOR(name, type, 64)
SB_VECTORS(i8, int8_t)
SB_VECTORS(u8, uint8_t)
SB_VECTORS(i16, int16_t)
SB_VECTORS(u16, uint16_t)
SB_VECTORS(i32, int32_t)
SB_VECTORS(u32, uint32_t)
SB_VECTORS(i64, int64_t)
SB_VECTORS(u64, uint64_t)
SB_VECTORS(f32, float)
SB_VECTORS(f64, double)

/* The vector that starts at an element of an array. */
#define SB_READ(type, element) (*(const type##_stored *)&(element))
#define SB_WRITE(type, element, value) (*(type##_stored *)&(element) = (value))

/* Lists of lanes, for shuffles. */
#define SB_FIRST4 0, 1, 2, 3
#define SB_FIRST8 SB_FIRST4, 4, 5, 6, 7
#define SB_FIRST16 SB_FIRST8, 8, 9, 10, 11, 12, 13, 14, 15
#define SB_FIRST32 SB_FIRST16, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31

/* Defines a table look-up on `lanes` bytes by the one on twice as many. */
#define SB_NARROWER_TABLE(lanes, twice)                                                   \
  SB_INLINE sb_i8x##lanes sb_table_i8x##lanes(const int8_t *table, sb_i8x##lanes x) {     \
    const sb_i8x##twice found =                                                           \
        sb_table_i8x##twice(table, __builtin_shufflevector(x, x, SB_FIRST##lanes, SB_FIRST##lanes)); \
    return __builtin_shufflevector(found, found, SB_FIRST##lanes);                        \
  }

/* Stops the compiler from regrouping a chain of integer sums, which would spill the tile. */
#ifndef SB_KEEP_IN_ORDER
#define SB_KEEP_IN_ORDER(sum) __asm__("" : "+v"(sum))
#endif

/* x86's vpmuldq. With the intrinsic, clang hoists its sign extension and needs three multiplies. */
#ifndef SB_MULTIPLY_EVEN
#define SB_MULTIPLY_EVEN(product, a, b) __asm__("vpmuldq %2, %1, %0" : "=v"(product) : "v"(a), "v"(b))
#endif

/* Computed in integers, since C does not let a pointer leave its array. */
#define SB_PREFETCH(array, index, cache_level) \
  __builtin_prefetch((const void *)((uintptr_t)(array) + (size_t)(index) * sizeof *(array)), 0, \
                     4 - (cache_level))

/* Defines `sb_interleave4`, whose lane i holds a[i], b[i], c[i] and d[i]. `zip` takes two
 * registers, the bits of an element, and `lo` or `hi`. `arranged` makes up for any reordering. */
#define SB_INTERLEAVE4(lanes, type, arranged, zip)                                            \
  SB_INLINE sb_i32x##lanes sb_interleave4_i32x##lanes(sb_i8x##lanes a, sb_i8x##lanes b,       \
                                                      sb_i8x##lanes c, sb_i8x##lanes d) {     \
    const type w = arranged((type)a), x = arranged((type)b);                                  \
    const type y = arranged((type)c), z = arranged((type)d);                                  \
    const type wx[] = {zip(w, x, 8, lo), zip(w, x, 8, hi)};                                   \
    const type yz[] = {zip(y, z, 8, lo), zip(y, z, 8, hi)};                                   \
    const type all[] = {zip(wx[0], yz[0], 16, lo), zip(wx[0], yz[0], 16, hi),                 \
                        zip(wx[1], yz[1], 16, lo), zip(wx[1], yz[1], 16, hi)};                \
    SB_LOAD(sb_i32x##lanes, result, all, sizeof all);                                         \
    return result;                                                                            \
  }

/* `x`, which the compiler must take to be a new value each time. */
SB_INLINE int32_t sb_opaque(int32_t x) {
  __asm__ volatile("" : "+r"(x));
  return x;
}

/* `x`, without what the compiler knows of how it was computed. */
SB_INLINE sb_index sb_index_opaque(sb_index x) {
  __asm__("" : "+r"(x));
  return x;
}

/* One lane of the interleaves, for a tensor too small to need more. */
SB_INLINE int32_t sb_interleave2(int8_t a, int8_t b) { return (uint16_t)a + b * 0x10000; }
SB_INLINE int32_t sb_interleave4(int8_t a, int8_t b, int8_t c, int8_t d) {
  return (uint8_t)a + (uint8_t)b * 0x100 + (uint8_t)c * 0x10000 + d * 0x1000000;
}

#define SB_FLUSH(type, bits, x, least) \
  ((type)((bits)x & ~(bits)((type)((bits)x & 0x7fffffff) < least)))

/* `mask ? a : b` in each lane. `bits` is the signed integer vector of the same shape as `type`. */
#define SB_BLEND(type, bits, mask, a, b)                    \
  ((type)((__builtin_convertvector(mask, bits) & (bits)a) | \
          (~__builtin_convertvector(mask, bits) & (bits)b)))

#endif
