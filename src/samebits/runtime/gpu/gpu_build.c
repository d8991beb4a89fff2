/* Builds OpenCL programs, and keeps their binaries.
 *
 * A file is named by a hash of all that went into it, and starts with a hash of the rest of itself,
 * since drivers may crash on a damaged binary. The cache only saves time, so its failures are not
 * errors. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

enum { LONGEST_PATH = 4096, MAX_BINARY = 1 << 30 };

typedef struct {
  uint64_t size, hash;
} header;

#define FNV_BASIS 0xcbf29ce484222325u

static uint64_t fnv1a(uint64_t hash, const void *data, size_t size) {
  for (size_t at = 0; at < size; ++at) hash = (hash ^ ((const uint8_t *)data)[at]) * 0x100000001b3u;
  return hash;
}

static uint64_t hash_texts(uint64_t hash, const char *const *texts) {
  for (; *texts; ++texts) hash = fnv1a(hash, *texts, strlen(*texts) + 1);
  return hash;
}

static cl_program *load(const sb_gpu_device *device, const char *path, const char *options) {
  FILE *file = fopen(path, "rb");
  if (!file) return NULL;
  header expected = {0, 0};
  const int plausible = fread(&expected, sizeof expected, 1, file) && expected.size < MAX_BINARY;
  const size_t size = (size_t)expected.size;
  uint8_t *binary = plausible ? malloc(size) : NULL;
  cl_program *program = NULL;
  if (binary && fread(binary, size, 1, file) && fnv1a(FNV_BASIS, binary, size) == expected.hash) {
    const uint8_t *bytes = binary;
    program = device->cl.CreateProgramWithBinary(device->context, 1, &device->id, &size, &bytes,
                                                 NULL, NULL);
  }
  if (program && device->cl.BuildProgram(program, 1, &device->id, options, NULL, NULL)) {
    device->cl.ReleaseProgram(program);
    program = NULL;
  }
  free(binary);
  fclose(file);
  return program;
}

/* A reader that meets a half-written file finds the wrong hash, and builds for itself. */
static void save(const sb_opencl *cl, cl_program *program, const char *path) {
  FILE *file = fopen(path, "wb");
  if (!file) return;
  size_t size = 0;
  cl->GetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL);
  uint8_t *binary = size ? malloc(size) : NULL;
  int written =
      binary && !cl->GetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL);
  if (written) {
    const header start = {size, fnv1a(FNV_BASIS, binary, size)};
    written = fwrite(&start, sizeof start, 1, file) && fwrite(binary, size, 1, file);
  }
  if (fclose(file) || !written) remove(path);
  free(binary);
}

static void report(const sb_gpu_device *device, cl_program *program, int32_t code,
                   sb_gpu_error *error) {
  size_t size = 0;
  device->cl.GetProgramBuildInfo(program, device->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
  char *log = calloc(size + 1, 1);
  if (log)
    device->cl.GetProgramBuildInfo(program, device->id, CL_PROGRAM_BUILD_LOG, size, log, NULL);
  sb_gpu_fail(error, SB_GPU_FAILED, "%s cannot build the kernels (OpenCL error %d): %s",
              device->name, (int)code, log ? log : "");
  free(log);
}

static uint32_t count_of(const char *const *texts) {
  uint32_t count = 0;
  while (texts[count]) ++count;
  return count;
}

static cl_program *compile(const sb_gpu_device *device, const char *const *source,
                           const char *options, sb_gpu_error *error) {
  const uint32_t before = count_of(sb_gpu_arithmetic_source), own = count_of(source);
  const char **pieces = calloc(before + own, sizeof *pieces);
  int32_t code = CL_OUT_OF_HOST_MEMORY;
  cl_program *program = NULL;
  if (pieces) {
    memcpy(pieces, sb_gpu_arithmetic_source, before * sizeof *pieces);
    memcpy(pieces + before, source, own * sizeof *pieces);
    program =
        device->cl.CreateProgramWithSource(device->context, before + own, pieces, NULL, &code);
    free(pieces);
  }
  if (!sb_gpu_check(error, code, "building the kernels")) return NULL;
  code = device->cl.BuildProgram(program, 1, &device->id, options, NULL, NULL);
  if (!code) return program;
  report(device, program, code, error);
  device->cl.ReleaseProgram(program);
  return NULL;
}

cl_program *sb_gpu_build(const sb_gpu_device *device, uint32_t capabilities,
                         const char *const *source, const char *cache_directory,
                         sb_gpu_error *error) {
  char options[128], path[LONGEST_PATH];
  snprintf(options, sizeof options, "-w -DSB_CAPABILITIES=%u%s%s", (unsigned)capabilities,
           capabilities & (SB_DIVIDE | SB_SQRT) ? " -cl-fp32-correctly-rounded-divide-sqrt" : "",
           capabilities & SB_DOT_PRODUCT && device->is_opencl3 ? " -cl-std=CL3.0" : "");
  const char *const settings[] = {device->name, device->driver, options, NULL};
  const uint64_t key =
      hash_texts(hash_texts(hash_texts(FNV_BASIS, settings), sb_gpu_arithmetic_source), source);
  const int caches =
      cache_directory && snprintf(path, sizeof path, "%s/samebits-%016llx.bin", cache_directory,
                                  (unsigned long long)key) < LONGEST_PATH;
  cl_program *program = caches ? load(device, path, options) : NULL;
  if (program) return program;
  program = compile(device, source, options, error);
  if (program && caches) save(&device->cl, program, path);
  return program;
}
