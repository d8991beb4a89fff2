/* Checks each model's bits on this device, or runs one model on raw tensors in files.
 *
 *   cc -Iinclude examples/main.c lib/lib*.a -lm -ldl -lpthread -o example
 *   ./example
 *   ./example [--model NAME] [--threads N] [--isa NAME] [--dump DIR] INPUT... OUTPUT...
 *
 * For a model with ranges, also give `--shape 1x7` for each input in turn. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "samebits.h"

enum { MAX_SHAPES = 256, MAX_RANK = 12 };

static void require(int condition, const char *subject, const char *problem) {
  if (condition) return;
  fprintf(stderr, "%s: %s\n", subject, problem);
  exit(1);
}

static void check(samebits_status status) {
  require(status == SAMEBITS_OK, "error", samebits_status_text(status));
}

static void self_test(const samebits_model *model, samebits_instance *net) {
  check(samebits_self_test(net));
  printf("%s: same bits on %s\n", samebits_model_name(model), samebits_isa(net));
}

static void resize(samebits_instance *net, const char **texts, int count) {
  static int sizes[MAX_SHAPES][MAX_RANK];
  samebits_shape shapes[MAX_SHAPES];
  for (int at = 0; at < count; ++at) {
    shapes[at].rank = 0;
    shapes[at].sizes = sizes[at];
    for (const char *rest = texts[at]; *rest;) {
      char *end;
      const long size = strtol(rest, &end, 10);
      require(end != rest && size == (int)size && shapes[at].rank < MAX_RANK, texts[at],
              "is not a shape such as 1x7");
      sizes[at][shapes[at].rank++] = (int)size;
      rest = end + (*end == 'x');
    }
  }
  samebits_failure why;
  const samebits_status status = samebits_resize(net, shapes, count, &why);
  require(status != SAMEBITS_BAD_INDEX, "--shape", "is needed once for each input");
  if (status == SAMEBITS_BAD_SHAPE)
    fprintf(stderr, "input '%s' got %lld, but %s\n", why.node, (long long)why.value, why.rule);
  check(status);
}

static void run(const samebits_model *model, samebits_instance *net, char **paths,
                const char *dump) {
  for (int at = 0; at < samebits_input_count(model); ++at, ++paths) {
    const size_t size = samebits_current_input(net, at)->byte_size;
    FILE *file = fopen(*paths, "rb");
    require(file != NULL, *paths, "cannot be read");
    const size_t found = fread(samebits_input_data(net, at), 1, size, file);
    require(found == size && fgetc(file) == EOF, *paths, "is not the size of the input");
    fclose(file);
  }
  const samebits_status status = dump ? samebits_run_and_dump(net, dump) : samebits_run(net);
  if (status == SAMEBITS_INVALID_INPUT) {
    samebits_failure failure;
    check(samebits_last_failure(net, &failure));
    fprintf(stderr, "node '%s' got %lld, but %s\n", failure.node, (long long)failure.value,
            failure.rule);
    exit(1);
  }
  check(status);
  for (int at = 0; at < samebits_output_count(model); ++at, ++paths) {
    const size_t size = samebits_current_output(net, at)->byte_size;
    FILE *file = fopen(*paths, "wb");
    require(file && fwrite(samebits_output_data(net, at), 1, size, file) == size && !fclose(file),
            *paths, "cannot be written");
  }
  printf("%s: ran on %s\n", samebits_model_name(model), samebits_isa(net));
}

int main(int count, char **arguments) {
  samebits_options options = {NULL, 0, 0, NULL, NULL};
  const samebits_model *chosen = NULL;
  const char *dump = NULL, *shapes[MAX_SHAPES];
  int shape_count = 0;
  for (++arguments, --count; count && strncmp(*arguments, "--", 2) == 0;
       arguments += 2, count -= 2) {
    const char *option = arguments[0], *value = arguments[1];
    require(value != NULL, option, "needs a value");
    if (strcmp(option, "--model") == 0) {
      chosen = samebits_model_named(value);
      require(chosen != NULL, value, "is not in this library");
    } else if (strcmp(option, "--threads") == 0) {
      options.threads = atoi(value);
    } else if (strcmp(option, "--shape") == 0) {
      require(shape_count < MAX_SHAPES, option, "is given too often");
      shapes[shape_count++] = value;
    } else if (strcmp(option, "--isa") == 0) {
      options.isa = value;
    } else {
      require(strcmp(option, "--dump") == 0, option, "is not an option");
      dump = value;
    }
  }
  if (!chosen && (count || dump)) chosen = samebits_model_at(0);

  for (int at = 0; at < samebits_model_count(); ++at) {
    const samebits_model *model = samebits_model_at(at);
    if (chosen && model != chosen) continue;
    options.arena_size = samebits_arena_size(model);
    options.arena = malloc(options.arena_size);
    samebits_instance *net;
    check(samebits_create(model, &options, &net));
    if (shape_count) resize(net, shapes, shape_count);
    if (count || dump) {
      require(count == samebits_input_count(model) + samebits_output_count(model),
              samebits_model_name(model), "needs a file for each input, then for each output");
      run(model, net, arguments, dump);
    } else {
      self_test(model, net);
    }
    samebits_destroy(net);
    free(options.arena);
  }
  return 0;
}
