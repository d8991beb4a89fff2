/* The primitives of the scalar language that C has no operator for. Each has one exact result,
 * whether the target has an instruction for it or not. Compile with -ffp-contract=off. */
#ifndef SAMEBITS_ARITHMETIC_H
#define SAMEBITS_ARITHMETIC_H

#include "program.h"

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__) || __FLT_EVAL_METHOD__ == 2 || \
    __FLT_EVAL_METHOD__ < 0
#error "-ffast-math, its parts and x87 arithmetic change the bits. Compile this file without them."
#endif
#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The weights are stored for a little-endian processor."
#endif

#define SB_INLINE SB_KEEP_DENORMALS static inline __attribute__((always_inline, unused))
#define SB_ALIGNED(bytes) __attribute__((aligned(bytes)))
#define SB_COPY __builtin_memcpy
#if defined(__clang__) && defined(__AVX512F__)
/* Clang 22 can crash selecting AVX-512 shuffles of a load of three words, so hide that it is one. */
static inline __attribute__((always_inline, unused)) void sb_load_12(void *to, const void *from) {
  int __attribute__((vector_size(16))) words = {0};
  SB_COPY(&words, from, 12);
  __asm__("" : "+v"(words));
  SB_COPY(to, &words, 16);
}
#define SB_LOAD(type, name, from, bytes) \
  type name = {0};                       \
  (bytes) == 12 && sizeof name == 16 ? sb_load_12(&name, from) : (void)SB_COPY(&name, from, bytes)
#else
#define SB_LOAD(type, name, from, bytes) \
  type name = {0};                       \
  SB_COPY(&name, from, bytes)
#endif

#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#define SB_UNROLL _Pragma("clang loop unroll(full)")
#define SB_NO_UNROLL _Pragma("clang loop unroll(disable)")
#else
#pragma GCC optimize("fp-contract=off", "no-strict-aliasing") /* for builds that forget the flags */
#if defined(__ARM_FEATURE_MVE) && __ARM_FEATURE_MVE & 2 /* see SB_KEEP_DENORMALS */
#pragma GCC optimize("no-tree-loop-vectorize", "no-tree-slp-vectorize")
#endif
#define SB_UNROLL _Pragma("GCC unroll 64")
#define SB_NO_UNROLL _Pragma("GCC unroll 1")
#endif

/* Range analysis may fold away every use of a variable. */
#pragma GCC diagnostic ignored "-Wunused-variable"

typedef uint16_t sb_f16; /* the bits of a float16 or a bfloat16 */

/* Indices. The operand of a division is never negative. */

SB_INLINE sb_index sb_index_div(sb_index x, uint32_t n) { return (sb_index)((size_t)x / n); }
SB_INLINE sb_index sb_index_mod(sb_index x, uint32_t n) { return (sb_index)((size_t)x % n); }
SB_INLINE sb_index sb_index_min(sb_index x, sb_index n) { return x < n ? x : n; }
SB_INLINE sb_index sb_index_max(sb_index x, sb_index n) { return x > n ? x : n; }

/* Integers */

#define SB_INTEGER(name, type, bits)                                                        \
  SB_INLINE type sb_min_##name(type a, type b) { return a < b ? a : b; }                    \
  SB_INLINE type sb_max_##name(type a, type b) { return a > b ? a : b; }                    \
  SB_INLINE type sb_abs_##name(type x) { return x > 0 ? x : (type)(0u - (uint##bits##_t)x); } \
  SB_INLINE type sb_clz_##name(type x) {                                                    \
    return (type)(x ? __builtin_clzll((uint##bits##_t)x) - (64 - bits) : bits);             \
  }
SB_INTEGER(b8, uint8_t, 8)
SB_INTEGER(i8, int8_t, 8)
SB_INTEGER(u8, uint8_t, 8)
SB_INTEGER(i16, int16_t, 16)
SB_INTEGER(u16, uint16_t, 16)
SB_INTEGER(i32, int32_t, 32)
SB_INTEGER(u32, uint32_t, 32)
SB_INTEGER(i64, int64_t, 64)
SB_INTEGER(u64, uint64_t, 64)

SB_INLINE int32_t sb_mul_high_i32(int32_t a, int32_t b) { return (int32_t)((int64_t)a * b >> 32); }

/* Floats */

#if defined(__SSE4_1__) || defined(__aarch64__) || defined(__wasm__)
#define SB_ROUNDING(name, type, f, whole)                                    \
  SB_INLINE type sb_rint_##name(type x) { return __builtin_rint##f(x); }     \
  SB_INLINE type sb_floor_##name(type x) { return __builtin_floor##f(x); }
#else
/* From `whole` up every float is a whole number, so adding it rounds the fraction away. */
#define SB_ROUNDING(name, type, f, whole)                                    \
  SB_INLINE type sb_rint_##name(type x) {                                    \
    const type size = __builtin_fabs##f(x);                                  \
    return size < whole ? __builtin_copysign##f(size + whole - whole, x) : x; \
  }                                                                          \
  SB_INLINE type sb_floor_##name(type x) {                                   \
    const type nearest = sb_rint_##name(x);                                  \
    return nearest > x ? nearest - 1 : nearest;                              \
  }
#endif

#define SB_FLOAT(name, type, bits, f, whole)                                 \
  SB_ROUNDING(name, type, f, whole)                                          \
  SB_INLINE type sb_ceil_##name(type x) { return -sb_floor_##name(-x); }     \
  SB_INLINE type sb_abs_##name(type x) { return __builtin_fabs##f(x); }      \
  SB_INLINE type sb_sqrt_##name(type x) { return __builtin_sqrt##f(x); }     \
  SB_INLINE type sb_bitcast_##name(bits x) {                                 \
    SB_LOAD(type, result, &x, sizeof x);                                     \
    return result;                                                           \
  }                                                                          \
  SB_INLINE bits sb_bits_of_##name(type x) {                                 \
    SB_LOAD(bits, result, &x, sizeof x);                                     \
    return result;                                                           \
  }
SB_FLOAT(f32, float, uint32_t, f, 0x1p23f)
SB_FLOAT(f64, double, uint64_t, , 0x1p52)

SB_INLINE float sb_flush_f32(float x, float least) { return sb_abs_f32(x) < least ? 0 : x; }

/* LLVM takes `a < b ? b : a` for a maximum, and may then return the wrong one of +0 and -0: on Arm,
 * RISC-V and wasm, and in older releases on x86 too. Adding to one side a zero that it cannot see
 * through prevents that. Other compilers get -0, and optimise the addition away. */
#if defined(__clang__) && (__clang_major__ < 19 || !defined(__x86_64__))
SB_INLINE float sb_hidden_zero(void) {
  uint32_t bits = 0;
  __asm__("" : "+r"(bits));
  return sb_bitcast_f32(bits);
}
#define SB_HIDDEN_ZERO sb_hidden_zero()
#else
#define SB_HIDDEN_ZERO (-0.0f)
#endif

/* Older releases of LLVM take 1 / sqrt(x) never to be negative, but 1 / sqrt(-0) is -inf. They know
 * nothing of the sign of a difference. */
#if defined(__clang__) && __clang_major__ < 19
#define SB_DIVISOR(x) ((x) - SB_HIDDEN_ZERO)
#else
#define SB_DIVISOR(x) (x)
#endif

SB_INLINE double sb_fma_f64(double a, double b, double c) { return __builtin_fma(a, b, c); }

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__riscv_flen) || defined(__hexagon__)
SB_INLINE float sb_fma_f32(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else
/* The product is exact in a double. An inexact sum is rounded to odd, so that narrowing it rounds
 * as the exact sum would. The C library's fmaf is not used, since some round twice. */
static __attribute__((noinline, unused)) float sb_fma_to_odd(float a, float b, float c) {
  const double product = (double)a * b, sum = product + c;
  const double c_part = sum - product, error = (product - (sum - c_part)) + (c - c_part);
  uint64_t bits = sb_bits_of_f64(sum);
  if (error < 0 || error > 0) bits = (bits - ((error < 0) != (sum < 0))) | 1;
  return (float)sb_bitcast_f64(bits);
}

/* Narrowing the sum as it is can go wrong only if it is a tie, or if the result is subnormal. */
#define SB_ROUNDED_TWICE(sum_bits, result_bits) \
  (((sum_bits) << 3 == 0x80000000u) + (((result_bits) << 1) - 1 < 0x01000000u))

SB_INLINE float sb_fma_f32(float a, float b, float c) {
  const double sum = (double)a * b + c;
  const int in_doubt = SB_ROUNDED_TWICE((uint32_t)sb_bits_of_f64(sum), sb_bits_of_f32((float)sum));
  return __builtin_expect(in_doubt, 0) ? sb_fma_to_odd(a, b, c) : (float)sum;
}
#endif

SB_INLINE float sb_cast_f16_to_f32(sb_f16 x) {
  const uint32_t sign = (uint32_t)(x & 0x8000u) << 16, size = (uint32_t)(x & 0x7fffu) << 13;
  if (size >= 0x7c00u << 13) return sb_bitcast_f32(sign | size | 0x7f800000u);
  if (size >= 0x400u << 13) return sb_bitcast_f32(sign | (size + (112u << 23)));
  const float subnormal = sb_bitcast_f32(size + (113u << 23)) - 0x1p-14f; /* by normal floats */
  return sb_bitcast_f32(sign | sb_bits_of_f32(subnormal));
}

SB_INLINE sb_f16 sb_cast_f32_to_f16(float x) {
  const uint32_t bits = sb_bits_of_f32(x), size = bits & 0x7fffffffu;
  uint32_t half;
  if (size > 0x7f800000u) {
    half = 0x7e00u;
  } else if (size >= 0x47800000u) {
    half = 0x7c00u;
  } else if (size < 0x38800000u) { /* floats near 0.5 are spaced as subnormal halves are */
    half = sb_bits_of_f32(sb_bitcast_f32(size) + 0.5f) - sb_bits_of_f32(0.5f);
  } else {
    half = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;
  }
  return (sb_f16)(half | (bits >> 16 & 0x8000u));
}

#endif
