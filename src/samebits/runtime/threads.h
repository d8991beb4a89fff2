/* A pool of threads that shares out each parallel kernel of a run. */
#ifndef SAMEBITS_THREADS_H
#define SAMEBITS_THREADS_H

#include "program.h"

typedef struct sb_pool sb_pool;

/* `threads` includes the caller's. Returns null if there is no memory or no thread to be had. */
sb_pool *sb_pool_create(int threads, size_t scratch_size);
void sb_pool_destroy(sb_pool *pool);

/* The `launch` of a run whose `launcher` is a pool. One pool serves one run at a time. */
int sb_pool_launch(sb_run *run, const sb_instruction *instruction);

#endif
