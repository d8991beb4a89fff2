/* Each thread owns a contiguous share of a step's items, which keeps its data in its own cache
 * from one step to the next, and helps with the other shares when it is done. The caller never
 * waits for a worker that has not started, so a sleeping or descheduled one costs nothing. */
#include "system.h"

#include <string.h>

#include "float_mode.h"
#include "threads.h"

#define LOAD(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)
#define ADD(place, value) __atomic_fetch_add(place, value, __ATOMIC_SEQ_CST)

enum {
  CACHE_LINE = 64,
  CHUNKS_PER_SHARE = 8,
  SPINS = 4000 /* some 100 microseconds: longer than a serial step, too short to show when idle */
};

typedef struct __attribute__((aligned(CACHE_LINE))) {
  sb_index next, end;
  sb_pool *pool;
  uint8_t *scratch;
  sb_thread thread;
} share;

struct sb_pool {
  share *shares;
  int threads, started;
  sb_monitor monitor;
  const sb_run *run;
  const sb_step *step;
  sb_index chunk;
  unsigned generation; /* odd while a step is open to workers */
  int working, sleeping, closing;
};

static void relax(void) {
#if defined(__x86_64__)
  __asm__ volatile("pause");
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static void take_items(sb_pool *pool, int self, uint8_t *scratch) {
  for (int turn = 0; turn < pool->threads; ++turn) {
    share *from = &pool->shares[(self + turn) % pool->threads];
    for (sb_index begin; (begin = ADD(&from->next, pool->chunk)) < from->end;) {
      const sb_index end = begin + pool->chunk;
      sb_run_items(pool->run, pool->step, scratch, begin, end < from->end ? end : from->end);
    }
  }
}

static void await_change(sb_pool *pool, unsigned seen) {
  for (int spin = 0; spin < SPINS; ++spin) {
    if (LOAD(&pool->generation) != seen) return;
    relax();
  }
  sb_monitor_enter(&pool->monitor);
  ADD(&pool->sleeping, 1);
  while (LOAD(&pool->generation) == seen) sb_monitor_wait(&pool->monitor);
  ADD(&pool->sleeping, -1);
  sb_monitor_leave(&pool->monitor);
}

static void advance(sb_pool *pool, unsigned by) {
  ADD(&pool->generation, by);
  if (LOAD(&pool->sleeping)) {
    sb_monitor_enter(&pool->monitor);
    sb_monitor_wake_all(&pool->monitor);
    sb_monitor_leave(&pool->monitor);
  }
}

static sb_thread_result work(void *argument) {
  share *own = argument;
  sb_pool *pool = own->pool;
  sb_swap_float_mode(SB_IEEE_MODE);
  for (;;) {
    const unsigned seen = LOAD(&pool->generation);
    if (LOAD(&pool->closing)) return 0;
    if (seen % 2) {
      ADD(&pool->working, 1);
      if (LOAD(&pool->generation) == seen) take_items(pool, (int)(own - pool->shares), own->scratch);
      ADD(&pool->working, -1);
    }
    await_change(pool, seen);
  }
}

int sb_pool_launch(sb_run *run, const sb_step *step) {
  sb_pool *pool = run->launcher;
  if (step->kind != SB_PARALLEL) {
    sb_run_items(run, step, run->scratch, 0, (sb_index)step->count);
    return 0;
  }
  const int64_t items = step->count;
  pool->run = run;
  pool->step = step;
  pool->chunk = (sb_index)((items - 1) / (pool->threads * CHUNKS_PER_SHARE) + 1);
  for (int at = 0; at < pool->threads; ++at) {
    pool->shares[at].next = (sb_index)(items * at / pool->threads);
    pool->shares[at].end = (sb_index)(items * (at + 1) / pool->threads);
  }
  advance(pool, 1);
  take_items(pool, 0, run->scratch);
  ADD(&pool->generation, 1);
  for (int spin = 0; LOAD(&pool->working); spin += spin < SPINS) {
    if (spin < SPINS) {
      relax();
    } else {
      sb_thread_yield();
    }
  }
  return 0;
}

static void *allocate(size_t size) {
  void *memory = sb_aligned_allocate(size, CACHE_LINE);
  return memory ? memset(memory, 0, size) : NULL;
}

sb_pool *sb_pool_create(int threads, size_t scratch_size) {
  sb_pool *pool = allocate(sizeof *pool);
  if (!pool) return NULL;
  sb_monitor_create(&pool->monitor);
  pool->threads = threads;
  pool->shares = allocate((size_t)threads * sizeof *pool->shares);
  for (pool->started = 1; pool->shares && pool->started < threads; ++pool->started) {
    share *own = &pool->shares[pool->started];
    own->pool = pool;
    own->scratch = allocate(scratch_size);
    if (!own->scratch || !sb_thread_start(&own->thread, work, own)) {
      sb_aligned_free(own->scratch);
      break;
    }
  }
  if (pool->shares && pool->started == threads) return pool;
  sb_pool_destroy(pool);
  return NULL;
}

void sb_pool_destroy(sb_pool *pool) {
  if (!pool) return;
  STORE(&pool->closing, 1);
  advance(pool, 2);
  for (int at = 1; at < pool->started; ++at) {
    sb_thread_join(pool->shares[at].thread);
    sb_aligned_free(pool->shares[at].scratch);
  }
  sb_monitor_destroy(&pool->monitor);
  sb_aligned_free(pool->shares);
  sb_aligned_free(pool);
}
