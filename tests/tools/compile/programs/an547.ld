/* For QEMU's mps3-an547. The example's addresses have only 512 KiB each there, which some cases
 * exceed, so all but the vectors and the stack lies in the board's DDR. */
ENTRY(reset)

SECTIONS {
  .vectors 0 : { KEEP(*(.vectors)) }
  .stack 0x20000000 (NOLOAD) : { . += 4096; stack_top = .; }

  .text 0x60000000 : { *(.text*) *(.rodata*) . = ALIGN(4); }
  data_in_flash = .;
  .data 0x68000000 : AT(data_in_flash) { data_start = .; *(.data*) . = ALIGN(4); data_end = .; }
  .bss (NOLOAD) : { *(.bss*) . = ALIGN(4); bss_end = .; }

  /DISCARD/ : { *(.ARM.exidx*) }
}
