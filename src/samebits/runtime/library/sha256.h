/* SHA-256, by which a library recognises a model's file and checks its own outputs. */
#ifndef SAMEBITS_SHA256_H
#define SAMEBITS_SHA256_H

#include "program.h"

enum { SB_HASH_SIZE = 32 };

typedef struct {
  uint32_t state[8];
  uint64_t length;
  uint8_t block[64];
} sb_sha256;

SB_HIDDEN void sb_sha256_start(sb_sha256 *hash);
SB_HIDDEN void sb_sha256_add(sb_sha256 *hash, const void *data, size_t size);
SB_HIDDEN void sb_sha256_finish(sb_sha256 *hash, uint8_t digest[SB_HASH_SIZE]);

#endif
