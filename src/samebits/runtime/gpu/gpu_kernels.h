/* What a device's kernels need when they are printed as C, to run in its place. */
#ifndef SAMEBITS_GPU_KERNELS_H
#define SAMEBITS_GPU_KERNELS_H

#include "gpu.h"
#include "vector.h"

/* The dot product of the four signed bytes of `x` with those in each lane of `w`. */
#define SB_BYTE(x, n) (((x) >> 8 * (n) & 0x7f) - ((x) >> 8 * (n) & 0x80))
#define sb_dot1(x, w)                                               \
  (SB_BYTE(x, 0) * SB_BYTE(w, 0) + SB_BYTE(x, 1) * SB_BYTE(w, 1) + \
   SB_BYTE(x, 2) * SB_BYTE(w, 2) + SB_BYTE(x, 3) * SB_BYTE(w, 3))
#define sb_dot2 sb_dot1
#define sb_dot4 sb_dot1
#define sb_dot8 sb_dot1

#endif
