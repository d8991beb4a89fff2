/* What a DLL needs of MinGW's static libraries, which backends/toolchain/windows.py leaves out. */
#include <stdarg.h>
#include <stdio.h>

/* The Universal C Runtime has only the general forms of printf. This selects C99's rules. */
#define AS_C99 _CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR

int DllMainCRTStartup(void) { return 1; }

int vfprintf(FILE *file, const char *format, va_list arguments) {
  return __stdio_common_vfprintf(0, file, format, NULL, arguments);
}

int vsnprintf(char *text, size_t size, const char *format, va_list arguments) {
  return __stdio_common_vsprintf(AS_C99, text, size, format, NULL, arguments);
}

int fprintf(FILE *file, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int length = vfprintf(file, format, arguments);
  va_end(arguments);
  return length;
}

int snprintf(char *text, size_t size, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int length = vsnprintf(text, size, format, arguments);
  va_end(arguments);
  return length;
}
