/* Hexagon's scalar core. */
#ifndef SAMEBITS_HEXAGON_H
#define SAMEBITS_HEXAGON_H

#include "arithmetic.h"

/* LLVM turns `x < low ? low : x` into sfmax, which loses a NaN. This hides the comparison. */
SB_INLINE int sb_opaque(int condition) {
  __asm__("" : "+r"(condition));
  return condition;
}
#define SB_IS_FLOAT(x) (__builtin_classify_type(x) == __builtin_classify_type(0.0))
#define sb_lt_b8(a, b) (SB_IS_FLOAT(a) ? sb_opaque((a) < (b)) : (a) < (b))
#define sb_le_b8(a, b) (SB_IS_FLOAT(a) ? sb_opaque((a) <= (b)) : (a) <= (b))

#endif
