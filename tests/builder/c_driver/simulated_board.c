/* Connects a program to test_examples.py, which models the DMAs and the memory around the simulated shell.
 *
 * It implements the functions of Vitis's standalone library that the bare-metal example calls. For the Linux example,
 * whose registers are memory, the linker redirects accelerator_open_device to a wrapper that replaces their accessors.
 */
#define _POSIX_C_SOURCE 200809L

#include "accelerator.h"
#include "vitis_stand_in.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { READ, WRITE, FLUSH, INVALIDATE, GET_TIME, SYNCHRONIZE };

static int get_socket(void) { return atoi(getenv("BOARD_SOCKET")); }

static void send_bytes(const void *bytes, size_t byte_count)
{
    if (send(get_socket(), bytes, byte_count, 0) != (ssize_t)byte_count) abort();
}

static void receive_bytes(void *bytes, size_t byte_count)
{
    if (recv(get_socket(), bytes, byte_count, MSG_WAITALL) != (ssize_t)byte_count) abort();
}

static uint64_t send_request(uint64_t command, uint64_t address, uint64_t value)
{
    uint64_t request[] = {command, address, value}, reply;
    send_bytes(request, sizeof request);
    receive_bytes(&reply, sizeof reply);
    return reply;
}

u32 Xil_In32(uintptr_t address) { return (u32)send_request(READ, address, 0); }
void Xil_Out32(uintptr_t address, u32 value) { send_request(WRITE, address, value); }
void XTime_GetTime(XTime *ticks) { *ticks = send_request(GET_TIME, 0, COUNTS_PER_SECOND); }

void Xil_DCacheFlushRange(INTPTR address, u32 byte_count)
{
    send_request(FLUSH, (uintptr_t)address, byte_count);
    send_bytes((void *)address, byte_count);
}

void Xil_DCacheInvalidateRange(INTPTR address, u32 byte_count)
{
    send_request(INVALIDATE, (uintptr_t)address, byte_count);
    receive_bytes((void *)address, byte_count);
}

static accelerator_platform example;

static uint32_t read_register(void *context, unsigned block, uint32_t offset)
{
    (void)context;
    return Xil_In32(block * BLOCK_BYTES + offset);
}

/* The value passes through the example's own mapping. */
static void write_register(void *context, unsigned block, uint32_t offset, uint32_t value)
{
    example.write_register(context, block, offset, value);
    Xil_Out32(block * BLOCK_BYTES + offset, example.read_register(context, block, offset));
}

/* The example writes u-dma-buf's attributes, and the test then does what they request. */
static int flush_cache(void *context, size_t offset, size_t byte_count)
{
    return example.flush_cache(context, offset, byte_count) || send_request(SYNCHRONIZE, 0, 0);
}

static int invalidate_cache(void *context, size_t offset, size_t byte_count)
{
    return example.invalidate_cache(context, offset, byte_count) || send_request(SYNCHRONIZE, 0, 0);
}

accelerator_status __real_accelerator_open_device(accelerator_device *device, const accelerator_platform *platform);

accelerator_status __wrap_accelerator_open_device(accelerator_device *device, const accelerator_platform *platform)
{
    accelerator_platform replaced = example = *platform;
    if (getenv("DMA_LENGTH_BITS")) { /* set only for the Linux example */
        replaced.read_register = read_register;
        replaced.write_register = write_register;
        replaced.flush_cache = flush_cache;
        replaced.invalidate_cache = invalidate_cache;
        replaced.dma_length_bits = (unsigned)atoi(getenv("DMA_LENGTH_BITS"));
    }
    return __real_accelerator_open_device(device, &replaced);
}
