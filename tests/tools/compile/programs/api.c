/* samebits.h, on a library whose first models are `classifier` and `counter` from samples.py.
 * Link it with --wrap for each allocator. */
#include <pthread.h>
#include <string.h>

#include "check.h"
#include "samebits_models.h"

static int allocations;
#define COUNTED(type, name, parameters, arguments)         \
  type __real_##name parameters;                           \
  type __wrap_##name parameters {                          \
    __atomic_fetch_add(&allocations, 1, __ATOMIC_RELAXED); \
    return __real_##name arguments;                        \
  }
COUNTED(void *, malloc, (size_t size), (size))
COUNTED(void *, calloc, (size_t count, size_t size), (count, size))
COUNTED(int, posix_memalign, (void **to, size_t alignment, size_t size), (to, alignment, size))

static const samebits_model *classifier, *counter;

static void test_descriptions(void) {
  CHECK(classifier == samebits_model_at(SAMEBITS_MODEL_CLASSIFIER));
  CHECK(strcmp(samebits_model_name(counter), "counter") == 0);
  CHECK(samebits_arena_size(classifier) == SAMEBITS_ARENA_SIZE_CLASSIFIER);
  CHECK(samebits_input_count(classifier) == 1 && samebits_output_count(classifier) == 1);
  const samebits_tensor *x = samebits_input(classifier, 0), *y = samebits_output(counter, 0);
  CHECK(strcmp(x->name, "image") == 0 && x->type == SAMEBITS_INT8 && x->byte_size == 432);
  CHECK(x->rank == 4 && x->shape[0] == 1 && x->shape[1] == 12 && x->shape[3] == 3);
  CHECK(x->scale_count == 1 && x->scales[0] == 0.02f && x->zero_points[0] == -3);
  CHECK(y->type == SAMEBITS_INT32 && y->element_size == 4 && y->scale_count == 0);
}

static void test_null_pointers(void) {
  samebits_instance *net = (samebits_instance *)&net;
  char data[1] = {0};
  CHECK(samebits_create(NULL, NULL, &net) == SAMEBITS_NULL_POINTER && !net);
  CHECK(samebits_create(classifier, NULL, NULL) == SAMEBITS_NULL_POINTER);
  CHECK(!samebits_model_named(NULL) && !samebits_model_name(NULL) && !samebits_arena_size(NULL));
  CHECK(!samebits_input(NULL, 0) && !samebits_output(NULL, 0) && !samebits_isa(NULL));
  CHECK(!samebits_input_data(NULL, 0) && !samebits_output_data(NULL, 0));
  CHECK(samebits_set_input(NULL, 0, data, 1) == SAMEBITS_NULL_POINTER);
  CHECK(samebits_get_output(NULL, 0, data, 1) == SAMEBITS_NULL_POINTER);
  CHECK(samebits_run(NULL) == SAMEBITS_NULL_POINTER &&
        samebits_reset(NULL) == SAMEBITS_NULL_POINTER);
  CHECK(samebits_cancel(NULL) == SAMEBITS_NULL_POINTER);
  CHECK(samebits_self_test(NULL) == SAMEBITS_NULL_POINTER);
  CHECK(samebits_run_traced(NULL, NULL, NULL) == SAMEBITS_NULL_POINTER);
  CHECK(samebits_run_and_dump(NULL, ".") == SAMEBITS_NULL_POINTER);
  samebits_destroy(NULL);
}

static void test_bad_arguments(void) {
  samebits_instance *net;
  char data[433] = {0};
  const samebits_options bad[] = {{.threads = -1}, {.threads = 257}, {.isa = "abacus"}};
  for (int at = 0; at < 3; ++at)
    CHECK(samebits_create(counter, &bad[at], &net) == SAMEBITS_BAD_OPTION);
  CHECK(!samebits_model_at(-1) && !samebits_model_at(samebits_model_count()));
  CHECK(!samebits_model_named("class") && !samebits_input(counter, 1) &&
        !samebits_output(counter, -1));
  CHECK(samebits_create(classifier, NULL, &net) == SAMEBITS_OK);
  CHECK(samebits_set_input(net, 0, data, 431) == SAMEBITS_WRONG_SIZE);
  CHECK(samebits_set_input(net, 0, data, 433) == SAMEBITS_WRONG_SIZE);
  CHECK(samebits_set_input(net, 0, NULL, 432) == SAMEBITS_NULL_POINTER);
  CHECK(samebits_set_input(net, 1, data, 432) == SAMEBITS_BAD_INDEX);
  CHECK(samebits_get_output(net, 0, data, 9) == SAMEBITS_WRONG_SIZE);
  CHECK(samebits_get_output(net, 0, NULL, 10) == SAMEBITS_NULL_POINTER);
  CHECK(samebits_get_output(net, -1, data, 10) == SAMEBITS_BAD_INDEX);
  CHECK(samebits_run_and_dump(net, ".") == SAMEBITS_NOT_TRACED);
  samebits_destroy(net);
  for (int status = -1; status < 100; ++status) {
    const int known = status >= SAMEBITS_OK && status <= SAMEBITS_BAD_SHAPE;
    CHECK(known == (strcmp(samebits_status_text(status), "unknown status") != 0));
  }
}

/* The arena ends where its allocation does, so the address sanitizer sees any overrun. */
static void test_own_arena(const samebits_model *model, size_t misalignment) {
  const size_t size = samebits_arena_size(model);
  char *memory = malloc(misalignment + size);
  samebits_options options = {.arena = memory + misalignment, .arena_size = size - 1};
  samebits_instance *net;
  const int before = allocations;
  CHECK(samebits_create(model, &options, &net) == SAMEBITS_ARENA_TOO_SMALL && !net);
  options.arena_size = size;
  CHECK(samebits_create(model, &options, &net) == SAMEBITS_OK);
  CHECK(samebits_self_test(net) == SAMEBITS_OK);
  samebits_destroy(net);
  CHECK(before > 0 && allocations == before);
  free(memory);
}

static int count(samebits_instance *net, int32_t step) {
  int32_t total;
  CHECK(samebits_set_input(net, 0, &step, sizeof step) == SAMEBITS_OK);
  CHECK(samebits_run(net) == SAMEBITS_OK);
  CHECK(samebits_get_output(net, 0, &total, sizeof total) == SAMEBITS_OK);
  return total;
}

static void test_state(void) {
  samebits_instance *one, *other;
  CHECK(!samebits_create(counter, NULL, &one) && !samebits_create(counter, NULL, &other));
  CHECK(count(one, 4) == 1792 && count(one, 4) == 1797 && count(other, 0) == 1536);
  CHECK(samebits_reset(one) == SAMEBITS_OK && count(one, 4) == 1792);
  CHECK(samebits_self_test(one) == SAMEBITS_OK && count(one, 4) == 1792);
  samebits_destroy(one);
  samebits_destroy(other);
}

#if !defined(SINGLE_THREADED)
static int stopped;

static void *cancel_until_stopped(void *net) {
  while (!__atomic_load_n(&stopped, __ATOMIC_RELAXED)) samebits_cancel(net);
  return NULL;
}

static void test_cancel(void) {
  const int32_t endless = -3; /* the total is zero, however often it is doubled */
  samebits_instance *net;
  pthread_t thread;
  CHECK(!samebits_create(counter, NULL, &net) && !samebits_set_input(net, 0, &endless, 4));
  CHECK(!pthread_create(&thread, NULL, cancel_until_stopped, net));
  CHECK(samebits_run(net) == SAMEBITS_CANCELLED);
  __atomic_store_n(&stopped, 1, __ATOMIC_RELAXED);
  pthread_join(thread, NULL);
  CHECK(samebits_reset(net) == SAMEBITS_OK && count(net, 4) == 1792);
  samebits_destroy(net);
}

static void *self_test(void *net) {
  CHECK(samebits_self_test(net) == SAMEBITS_OK);
  return NULL;
}

static void test_instances_on_threads(const samebits_model *model) {
  enum { COUNT = 3 };
  samebits_instance *nets[COUNT];
  pthread_t threads[COUNT];
  for (int at = 0; at < COUNT; ++at) {
    const samebits_options options = {.threads = at + 1, .isa = at == 1 ? BASELINE : NULL};
    CHECK(samebits_create(model, &options, &nets[at]) == SAMEBITS_OK);
  }
  CHECK(strcmp(samebits_isa(nets[1]), BASELINE) == 0);
  const int before = allocations;
  for (int at = 0; at < COUNT; ++at)
    CHECK(!pthread_create(&threads[at], NULL, self_test, nets[at]));
  for (int at = 0; at < COUNT; ++at) pthread_join(threads[at], NULL);
  CHECK(allocations == before);
  for (int at = 0; at < COUNT; ++at) samebits_destroy(nets[at]);
}
#endif

int main(void) {
  classifier = samebits_model_named("classifier");
  counter = samebits_model_named("counter");
  test_descriptions();
  test_null_pointers();
  test_bad_arguments();
  test_state();
  for (int at = 0; at < samebits_model_count(); ++at) {
    test_own_arena(samebits_model_at(at), 0);
    test_own_arena(samebits_model_at(at), 1);
  }
#if defined(SINGLE_THREADED)
  samebits_instance *net;
  CHECK(samebits_create(counter, &(samebits_options){.threads = 2}, &net) == SAMEBITS_NO_THREADS);
#else
  test_cancel();
  for (int at = 0; at < samebits_model_count(); ++at)
    test_instances_on_threads(samebits_model_at(at));
#endif
  return 0;
}
