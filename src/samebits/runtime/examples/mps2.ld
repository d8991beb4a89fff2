/* Code and constants at address zero, and RAM at 0x20000000. The stack comes first there, so that
 * an overflow cannot reach the arena. */
ENTRY(reset)

SECTIONS {
  .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) . = ALIGN(4); }
  data_in_flash = .;

  .stack 0x20000000 (NOLOAD) : { . += DEFINED(STACK_SIZE) ? STACK_SIZE : 4096; stack_top = .; }
  .data : AT(data_in_flash) { data_start = .; *(.data*) . = ALIGN(4); data_end = .; }
  .bss (NOLOAD) : { *(.bss*) . = ALIGN(4); bss_end = .; }

  /DISCARD/ : { *(.ARM.exidx*) }
}
