/* As FIPS 180-4 defines it. It is written for size on a microcontroller, and for speed where there
 * is a C library, since a model's whole file is hashed there each time that it is opened. */
#include "sha256.h"

#include "arithmetic.h"

#if __STDC_HOSTED__
#define EACH_ROUND SB_UNROLL
#else
#define EACH_ROUND
#endif

/* The fractions of the first primes' square roots, and of their cube roots. */
static const uint32_t INITIAL[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
static const uint32_t ROUND[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t x, int by) { return x >> by | x << (32 - by); }

static void compress(sb_sha256 *hash) {
  uint32_t words[16], v[8];
  for (int at = 0; at < 8; ++at) v[at] = hash->state[at];
  EACH_ROUND
  for (int round = 0; round < 64; ++round) {
    uint32_t *word = &words[round % 16];
    if (round < 16) {
      const uint8_t *b = &hash->block[4 * round];
      *word = (uint32_t)b[0] << 24 | (uint32_t)b[1] << 16 | (uint32_t)b[2] << 8 | b[3];
    } else {
      const uint32_t x = words[(round + 1) % 16], y = words[(round + 14) % 16];
      *word += (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + words[(round + 9) % 16] +
               (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
    }
    const uint32_t a = v[0], e = v[4];
    const uint32_t sum = v[7] + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
                         ((e & v[5]) | (~e & v[6])) + ROUND[round] + *word;
    const uint32_t majority = (a & v[1]) | (v[2] & (a | v[1]));
    v[7] = v[6], v[6] = v[5], v[5] = e, v[4] = v[3] + sum, v[3] = v[2], v[2] = v[1], v[1] = a;
    v[0] = sum + (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + majority;
  }
  for (int at = 0; at < 8; ++at) hash->state[at] += v[at];
}

void sb_sha256_start(sb_sha256 *hash) {
  for (int at = 0; at < 8; ++at) hash->state[at] = INITIAL[at];
  hash->length = 0;
}

void sb_sha256_add(sb_sha256 *hash, const void *data, size_t size) {
  for (size_t at = 0; at < size;) {
    const size_t count = __STDC_HOSTED__ && hash->length % 64 == 0 && size - at >= 64 ? 64 : 1;
    if (count == 64) {
      __builtin_memcpy(hash->block, (const uint8_t *)data + at, 64);
    } else {
      hash->block[hash->length % 64] = ((const uint8_t *)data)[at];
    }
    at += count;
    hash->length += count;
    if (hash->length % 64 == 0) compress(hash);
  }
}

static void add_byte(sb_sha256 *hash, uint8_t byte) { sb_sha256_add(hash, &byte, 1); }

void sb_sha256_finish(sb_sha256 *hash, uint8_t digest[SB_HASH_SIZE]) {
  uint64_t bits = hash->length * 8;
  add_byte(hash, 0x80);
  while (hash->length % 64 != 56) add_byte(hash, 0);
  for (int at = 0; at < 8; ++at, bits <<= 8) add_byte(hash, (uint8_t)(bits >> 56));
  for (int at = 0; at < SB_HASH_SIZE; ++at) {
    digest[at] = (uint8_t)(hash->state[at / 4] >> (24 - at % 4 * 8));
  }
}
