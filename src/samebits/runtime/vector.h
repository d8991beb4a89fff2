/* Vector types and idioms, in the extension that gcc and clang share. */
#ifndef SAMEBITS_VECTOR_H
#define SAMEBITS_VECTOR_H

#include "arithmetic.h"

#define SB_VECTOR(name, type, lanes) \
  typedef type sb_##name##x##lanes __attribute__((vector_size(lanes * sizeof(type))));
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

#define SB_TIMES4(x) x, x, x, x
#define SB_TIMES16(x) SB_TIMES4(x), SB_TIMES4(x), SB_TIMES4(x), SB_TIMES4(x)
#define SB_SPLAT2(type, x) ((type){x, x})
#define SB_SPLAT4(type, x) ((type){SB_TIMES4(x)})
#define SB_SPLAT8(type, x) ((type){SB_TIMES4(x), SB_TIMES4(x)})
#define SB_SPLAT16(type, x) ((type){SB_TIMES16(x)})
#define SB_SPLAT32(type, x) ((type){SB_TIMES16(x), SB_TIMES16(x)})
#define SB_SPLAT64(type, x) ((type){SB_TIMES16(x), SB_TIMES16(x), SB_TIMES16(x), SB_TIMES16(x)})

/* `mask ? a : b` in each lane. `bits` is the signed integer vector of the same shape as `type`. */
#define SB_BLEND(type, bits, mask, a, b)                    \
  ((type)((__builtin_convertvector(mask, bits) & (bits)a) | \
          (~__builtin_convertvector(mask, bits) & (bits)b)))

#endif
