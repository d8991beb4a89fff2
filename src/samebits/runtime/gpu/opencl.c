/* Finds the OpenCL library. It is never closed, because drivers leave threads running in it. */
#include "opencl.h"

#include <string.h>

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

static void *open_library(const char *name) { /* never from the current directory */
  return LoadLibraryExA(name, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}
static void *find(void *library, const char *name) {
  return (void *)(uintptr_t)GetProcAddress(library, name);
}
#else
#include <dlfcn.h>

static void *open_library(const char *name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }
static void *find(void *library, const char *name) { return dlsym(library, name); }
#endif

static const char *const library_names[] = {
#if defined(__ANDROID__)
    "libOpenCL.so",
    "libOpenCL-pixel.so",
    "libOpenCL-car.so",
#elif defined(__APPLE__)
    "/System/Library/Frameworks/OpenCL.framework/OpenCL",
#elif defined(_WIN32)
    "OpenCL.dll",
#else
    "libOpenCL.so.1",
    "libOpenCL.so",
#endif
};

/* ISO C has no cast from an object pointer to a function pointer. */
static int assign(void *function, void *address) {
  memcpy(function, &address, sizeof address);
  return address != NULL;
}

static int load_from(sb_opencl *cl, const char *name) {
  void *library = open_library(name);
  if (!library) return 0;
  /* The libraries of Pixel phones and of cars must be switched on, and hand out functions. */
  void (*enable)(void), *(*pointer_to)(const char *);
  if (assign(&enable, find(library, "enableOpenCL"))) enable();
  assign(&pointer_to, find(library, "loadOpenCLPointer"));
  int complete = 1;
#define FIND(result, name, ...) \
  complete &= assign(&cl->name, pointer_to ? pointer_to("cl" #name) : find(library, "cl" #name));
  SB_OPENCL_FUNCTIONS(FIND)
  return complete;
}

int sb_opencl_load(sb_opencl *cl, const char *path) {
  if (path) return load_from(cl, path);
  for (size_t at = 0; at < sizeof library_names / sizeof *library_names; ++at) {
    if (load_from(cl, library_names[at])) return 1;
  }
  return 0;
}
