/* Each thread takes one contiguous share of a kernel's work items, so its part of a tensor is still
 * in its own cache for the next kernel. Shares follow each thread's recent speed, since cores
 * differ. The caller never waits for a worker that has not started: it does that share itself. */
#include "system.h"

#include <string.h>

#include "float_mode.h"
#include "threads.h"

#define LOAD(address) __atomic_load_n(address, __ATOMIC_SEQ_CST)
#define STORE(address, value) __atomic_store_n(address, value, __ATOMIC_SEQ_CST)
#define ADD(address, value) __atomic_fetch_add(address, value, __ATOMIC_SEQ_CST)

enum {
  LINE_PAIR_BYTES = 128, /* processors fetch cache lines in pairs */
  SPINS = 8000, /* about 200 us: longer than a serial kernel, and negligible when idle */
  AVERAGING_NANOSECONDS = 1000000 /* of work, for a thread's speed */
};

enum { IDLE, OFFERED, TAKEN, CLOSING };

/* All that the caller and a worker exchange is in one cache line, which may take 0.3 us to move. */
typedef struct __attribute__((aligned(LINE_PAIR_BYTES))) {
  int state;
  const sb_run *run;
  const sb_instruction *instruction;
  sb_index begin, end;
  int64_t nanoseconds; /* that the share took */
  sb_pool *pool;
  uint8_t *scratch;
  sb_thread thread;
} share;

struct sb_pool {
  share *shares; /* the first is the caller's */
  float *speeds; /* they add up to one */
  int threads, started, sleeping;
  sb_monitor monitor;
};

static void relax(void) {
#if defined(__x86_64__)
  __asm__ volatile("pause");
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static int change(share *own, int from, int to) {
  return __atomic_compare_exchange_n(&own->state, &from, to, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static void run_share(share *own, uint8_t *scratch) {
  const int64_t start = sb_nanoseconds();
  sb_run_items(own->run, own->instruction, scratch, own->begin, own->end);
  own->nanoseconds = sb_nanoseconds() - start + 1;
}

static void await_offer(share *own) {
  sb_pool *pool = own->pool;
  for (int spin = 0; spin < SPINS; ++spin) {
    if (LOAD(&own->state) != IDLE) return;
    relax();
  }
  sb_monitor_enter(&pool->monitor);
  ADD(&pool->sleeping, 1);
  if (LOAD(&own->state) == IDLE) sb_monitor_wait(&pool->monitor);
  ADD(&pool->sleeping, -1);
  sb_monitor_leave(&pool->monitor);
}

static void wake_sleepers(sb_pool *pool) {
  if (ADD(&pool->sleeping, 0)) { /* unlike a load, this cannot overtake the offers */
    sb_monitor_enter(&pool->monitor);
    sb_monitor_wake_all(&pool->monitor);
    sb_monitor_leave(&pool->monitor);
  }
}

static sb_thread_result work(void *argument) {
  share *own = argument;
  sb_swap_float_mode(SB_IEEE_MODE);
  while (LOAD(&own->state) != CLOSING) {
    if (change(own, OFFERED, TAKEN)) {
      run_share(own, own->scratch);
      STORE(&own->state, IDLE);
    }
    await_offer(own);
  }
  return 0;
}

static void offer(sb_pool *pool, const sb_run *run, const sb_instruction *instruction) {
  sb_index end = (sb_index)instruction->count;
  double before = 1;
  for (int at = pool->threads - 1; at >= 0; --at) {
    share *own = &pool->shares[at];
    before -= pool->speeds[at];
    const sb_index wanted = at ? (sb_index)(before * instruction->count + 0.5) : 0;
    own->run = run;
    own->instruction = instruction;
    own->end = end;
    own->begin = end = wanted < 0 ? 0 : wanted < end ? wanted : end;
    if (at && own->begin < own->end) __atomic_store_n(&own->state, OFFERED, __ATOMIC_RELEASE);
  }
  wake_sleepers(pool);
}

/* Returns whether every thread did a share of its own. */
static int collect(sb_pool *pool, uint8_t *scratch) {
  int all = 1;
  for (int at = 1; at < pool->threads; ++at) {
    share *own = &pool->shares[at];
    if (LOAD(&own->state) == OFFERED && change(own, OFFERED, IDLE)) {
      run_share(own, scratch);
      all = 0;
    }
  }
  for (int at = 0; at < pool->threads; ++at) {
    for (int spin = 0; LOAD(&pool->shares[at].state) != IDLE; spin += spin < SPINS) {
      spin < SPINS ? relax() : sb_thread_yield();
    }
    all &= pool->shares[at].begin < pool->shares[at].end;
  }
  return all;
}

static float rate(const share *own) { return (float)(own->end - own->begin) / own->nanoseconds; }

/* Speeds have a floor, or a slowed thread would get no work with which to show that it
 * recovered. */
static void learn_speeds(sb_pool *pool) {
  const float time = (float)pool->shares[0].nanoseconds;
  const float weight = time / (time + AVERAGING_NANOSECONDS), least = 0.25f / pool->threads;
  float total = 0;
  for (int at = 0; at < pool->threads; ++at) total += rate(&pool->shares[at]);
  float kept = 0;
  for (int at = 0; at < pool->threads; ++at) {
    const float shown = rate(&pool->shares[at]) / total;
    kept += pool->speeds[at] += weight * ((shown > least ? shown : least) - pool->speeds[at]);
  }
  for (int at = 0; at < pool->threads; ++at) pool->speeds[at] /= kept;
}

int sb_pool_launch(sb_run *run, const sb_instruction *instruction) {
  sb_pool *pool = run->launcher;
  if (instruction->kind != SB_PARALLEL) {
    sb_run_items(run, instruction, run->scratch, 0, (sb_index)instruction->count);
    return 0;
  }
  offer(pool, run, instruction);
  if (pool->shares[0].end) run_share(pool->shares, run->scratch);
  if (collect(pool, run->scratch)) learn_speeds(pool);
  return 0;
}

static void *allocate(size_t size) {
  void *memory = sb_aligned_allocate(size, LINE_PAIR_BYTES);
  return memory ? memset(memory, 0, size) : NULL;
}

sb_pool *sb_pool_create(int threads, size_t scratch_size) {
  sb_pool *pool = allocate(sizeof *pool);
  if (!pool) return NULL;
  sb_monitor_create(&pool->monitor);
  pool->threads = threads;
  pool->shares = allocate((size_t)threads * sizeof *pool->shares);
  pool->speeds = allocate((size_t)threads * sizeof *pool->speeds);
  const int allocated = pool->shares && pool->speeds;
  for (int at = 0; allocated && at < threads; ++at) pool->speeds[at] = 1.0f / threads;
  for (pool->started = 1; allocated && pool->started < threads; ++pool->started) {
    share *own = &pool->shares[pool->started];
    own->pool = pool;
    own->scratch = allocate(scratch_size);
    if (!own->scratch || !sb_thread_start(&own->thread, work, own)) {
      sb_aligned_free(own->scratch);
      break;
    }
  }
  if (allocated && pool->started == threads) return pool;
  sb_pool_destroy(pool);
  return NULL;
}

void sb_pool_destroy(sb_pool *pool) {
  if (!pool) return;
  for (int at = 1; at < pool->started; ++at) STORE(&pool->shares[at].state, CLOSING);
  wake_sleepers(pool);
  for (int at = 1; at < pool->started; ++at) {
    sb_thread_join(pool->shares[at].thread);
    sb_aligned_free(pool->shares[at].scratch);
  }
  sb_monitor_destroy(&pool->monitor);
  sb_aligned_free(pool->shares);
  sb_aligned_free(pool->speeds);
  sb_aligned_free(pool);
}
