/* The declarations that the bare-metal example needs from Vitis's standalone library. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#define BLOCK_BYTES 0x10000u
#define COUNTS_PER_SECOND (666666687 / 2)
#define xil_printf printf

typedef uint32_t u32;
typedef intptr_t INTPTR;
typedef uint64_t XTime;

u32 Xil_In32(uintptr_t address);
void Xil_Out32(uintptr_t address, u32 value);
void Xil_DCacheFlushRange(INTPTR address, u32 byte_count);
void Xil_DCacheInvalidateRange(INTPTR address, u32 byte_count);
void XTime_GetTime(XTime *ticks);
