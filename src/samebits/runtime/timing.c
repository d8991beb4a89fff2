/* A launcher that times each step, for `samebits bench`. */
#define _POSIX_C_SOURCE 200809L
#include <time.h>

#include "threads.h"

typedef struct {
  int64_t *nanoseconds; /* one total for each step */
  sb_pool *pool;        /* may be null */
} sb_timer;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

int sb_timed_launch(sb_run *run, const sb_step *step) {
  const sb_timer *timer = run->launcher;
  sb_run inner = *run;
  inner.launcher = timer->pool;
  const int64_t start = now();
  if (timer->pool) {
    sb_pool_launch(&inner, step);
  } else {
    sb_run_items(run, step, run->scratch, 0, (sb_index)step->count);
  }
  timer->nanoseconds[step - run->program->steps] += now() - start;
  return 0;
}
