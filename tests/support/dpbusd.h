/* Goes before AVX-VNNI code, whose one new instruction is all that an AVX2 processor lacks. */
#include <simde/x86/avx512/dpbusd.h>

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
