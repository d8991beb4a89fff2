/* Threads, aligned memory and the clock, on POSIX and on Windows. Include this before any other
 * header, since it says which part of POSIX they should declare. */
#ifndef SAMEBITS_SYSTEM_H
#define SAMEBITS_SYSTEM_H

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <stdint.h>
#include <windows.h>

typedef HANDLE sb_thread;
typedef DWORD sb_thread_result;
typedef struct {
  SRWLOCK mutex;
  CONDITION_VARIABLE wake;
} sb_monitor;

static inline int sb_thread_start(sb_thread *thread, sb_thread_result (*work)(void *), void *data) {
  return (*thread = CreateThread(NULL, 0, work, data, 0, NULL)) != NULL;
}
static inline void sb_thread_join(sb_thread thread) {
  WaitForSingleObject(thread, INFINITE);
  CloseHandle(thread);
}
static inline void sb_thread_yield(void) { SwitchToThread(); }

static inline void sb_monitor_create(sb_monitor *self) {
  *self = (sb_monitor){SRWLOCK_INIT, CONDITION_VARIABLE_INIT};
}
static inline void sb_monitor_destroy(sb_monitor *self) { (void)self; }
static inline void sb_monitor_enter(sb_monitor *self) { AcquireSRWLockExclusive(&self->mutex); }
static inline void sb_monitor_leave(sb_monitor *self) { ReleaseSRWLockExclusive(&self->mutex); }
static inline void sb_monitor_wake_all(sb_monitor *self) { WakeAllConditionVariable(&self->wake); }
static inline void sb_monitor_wait(sb_monitor *self) {
  SleepConditionVariableSRW(&self->wake, &self->mutex, INFINITE, 0);
}

static inline void *sb_aligned_allocate(size_t size, size_t alignment) {
  return _aligned_malloc(size ? size : 1, alignment);
}
static inline void sb_aligned_free(void *memory) { _aligned_free(memory); }

static inline int64_t sb_nanoseconds(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return (int64_t)((double)ticks.QuadPart * 1e9 / (double)rate.QuadPart);
}

#else
#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

typedef pthread_t sb_thread;
typedef void *sb_thread_result;
typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t wake;
} sb_monitor;

/* Returns zero on failure. */
static inline int sb_thread_start(sb_thread *thread, sb_thread_result (*work)(void *), void *data) {
  return pthread_create(thread, NULL, work, data) == 0;
}
static inline void sb_thread_join(sb_thread thread) { pthread_join(thread, NULL); }
static inline void sb_thread_yield(void) { sched_yield(); }

static inline void sb_monitor_create(sb_monitor *self) {
  pthread_mutex_init(&self->mutex, NULL);
  pthread_cond_init(&self->wake, NULL);
}
static inline void sb_monitor_destroy(sb_monitor *self) {
  pthread_cond_destroy(&self->wake);
  pthread_mutex_destroy(&self->mutex);
}
static inline void sb_monitor_enter(sb_monitor *self) { pthread_mutex_lock(&self->mutex); }
static inline void sb_monitor_leave(sb_monitor *self) { pthread_mutex_unlock(&self->mutex); }
static inline void sb_monitor_wake_all(sb_monitor *self) { pthread_cond_broadcast(&self->wake); }
static inline void sb_monitor_wait(sb_monitor *self) {
  pthread_cond_wait(&self->wake, &self->mutex);
}

/* Returns null only without memory, even if `size` is zero. */
static inline void *sb_aligned_allocate(size_t size, size_t alignment) {
  void *memory;
  return posix_memalign(&memory, alignment, size ? size : 1) ? NULL : memory;
}
static inline void sb_aligned_free(void *memory) { free(memory); }

static inline int64_t sb_nanoseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}
#endif

#endif
