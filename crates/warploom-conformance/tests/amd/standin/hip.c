// A stand-in for libamdhip64 that records each thread's calls. Its memory is the host's.
//
// Every module is saved in the folder SCRATCH. One that is LLVM IR text, as the stand-in for comgr leaves it, is
// compiled for the host by RETARGET, and its launches really run. A real code object cannot be launched.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "waves.h"

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE = 101, INVALID_IMAGE = 200, LAUNCH_FAILURE = 719 };

// It behaves as if another thread were always capturing this stream into a graph.
enum { CAPTURED_STREAM = 9, RELAXED = 2 };

static const char *const architectures[] = {
    "gfx90a:sramecc+:xnack-", "gfx942:sramecc+:xnack-", "gfx950:sramecc+:xnack-",
    "gfx1100", "gfx1201", "gfx1151", "gfx1030", "gfx906:xnack-", "gfx803",
};
enum { DEVICES = sizeof architectures / sizeof *architectures };
static const size_t memory_bytes = 1UL << 36;

// What retarget.py exports under the kernel's name.
typedef struct {
    Entry *entry;
    uint32_t threads, wave_size;
} Function;

static _Thread_local int device, capture_mode;
static _Thread_local const char *cause;
static _Thread_local char calls[1 << 14];

// Notes a call, as far as there is room.
static int record(const char *format, ...) {
    va_list values;
    va_start(values, format);
    size_t used = strlen(calls);
    vsnprintf(calls + used, sizeof calls - used, format, values);
    va_end(values);
    return SUCCESS;
}

// Hands over this thread's calls since the last time, one a line.
void standin_take_calls(char taken[sizeof calls]) {
    strcpy(taken, calls);
    *calls = 0;
}

static int fail(int status, const char *why) {
    cause = why;
    return status;
}

const char *hipGetErrorString(int status) { return cause; }
int hipInit(unsigned flags) { return flags ? fail(INVALID_VALUE, "unknown flags") : SUCCESS; }
int hipGetDeviceCount(int *count) { return *count = DEVICES, SUCCESS; }
int hipGetDevice(int *index) { return *index = device, SUCCESS; }
int hipSetDevice(int index) { return device = index, record("hipSetDevice %d\n", index); }

// The offsets are those of hipDeviceProp_tR0600.
int hipGetDevicePropertiesR0600(char properties[1472], int index) {
    if (index < 0 || index >= DEVICES) return fail(INVALID_DEVICE, "invalid device");
    memset(properties, 0x55, 1472);
    strcpy(properties, "Stand-in");
    *(size_t *)(properties + 288) = memory_bytes;
    *(int *)(properties + 388) = 6;
    *(int *)(properties + 396) = 0;
    strcpy(properties + 1160, architectures[index]);
    return SUCCESS;
}

// The first words of hipMemPoolProps: pinned, not shared, on a device, and that device.
int hipMemPoolCreate(size_t *pool, const int properties[4]) {
    if (properties[0] != 1 || properties[1] != 0 || properties[2] != 1) return fail(INVALID_VALUE, "no such pool");
    return *pool = 100 + properties[3], SUCCESS;
}

int hipMemPoolSetAttribute(size_t pool, int attribute, uint64_t *value) {
    return record("hipMemPoolSetAttribute pool=%zu attribute=%d %#lx\n", pool, attribute, *value);
}

// An allocation follows a header with its size. It starts as NaNs, unless it is too large to touch.
enum { HEADER = 256, MOST_TOUCHED = 1 << 26 };

int hipMallocFromPoolAsync(char **address, size_t bytes, size_t pool, size_t stream) {
    if (capture_mode != RELAXED) return fail(INVALID_VALUE, "another thread is capturing");
    if (bytes > memory_bytes) return fail(OUT_OF_MEMORY, "out of memory");
    size_t *size = mmap(NULL, HEADER + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (size == MAP_FAILED) return fail(OUT_OF_MEMORY, "out of address space");
    *size = HEADER + bytes;
    *address = (char *)size + HEADER;
    if (bytes <= MOST_TOUCHED) memset(*address, 0xFF, bytes);
    return record("hipMallocFromPoolAsync %zu pool=%zu stream=%zu\n", bytes, pool, stream);
}

int hipFreeAsync(char *address, size_t stream) {
    if (capture_mode != RELAXED) return fail(INVALID_VALUE, "another thread is capturing");
    munmap(address - HEADER, *(size_t *)(address - HEADER));
    return record("hipFreeAsync stream=%zu\n", stream);
}

int hipMemcpyWithStream(void *to, const void *from, size_t bytes, int kind, size_t stream) {
    memcpy(to, from, bytes);
    return record("hipMemcpyWithStream %zu kind=%d stream=%zu\n", bytes, kind, stream);
}

int hipMemsetAsync(void *address, int byte, size_t bytes, size_t stream) {
    memset(address, byte, bytes);
    return record("hipMemsetAsync %zu stream=%zu\n", bytes, stream);
}

int hipStreamSynchronize(size_t stream) { return record("hipStreamSynchronize stream=%zu\n", stream); }

int hipStreamIsCapturing(size_t stream, int *status) { return *status = stream == CAPTURED_STREAM, SUCCESS; }

int hipThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return SUCCESS;
}

int hipEventCreate(struct timespec **event) { return *event = malloc(sizeof **event), SUCCESS; }
int hipEventDestroy(struct timespec *event) { return free(event), record("hipEventDestroy\n"); }
int hipEventSynchronize(struct timespec *event) { return record("hipEventSynchronize\n"); }

int hipEventRecord(struct timespec *event, size_t stream) {
    clock_gettime(CLOCK_MONOTONIC, event);
    return record("hipEventRecord stream=%zu\n", stream);
}

int hipEventElapsedTime(float *milliseconds, struct timespec *start, struct timespec *end) {
    *milliseconds = (end->tv_sec - start->tv_sec) * 1e3 + (end->tv_nsec - start->tv_nsec) / 1e6;
    return SUCCESS;
}

int hipModuleLoadData(void **module, const char *image) {
    const Elf64_Ehdr *elf = strncmp(image, ELFMAG, SELFMAG) ? NULL : (const Elf64_Ehdr *)image;
    char path[4096] = SCRATCH "/XXXXXX", command[8192];
    FILE *file = fdopen(mkstemp(path), "w");
    if (!file) return fail(INVALID_IMAGE, "cannot write in " SCRATCH);
    fwrite(image, 1, elf ? elf->e_shoff + elf->e_shnum * elf->e_shentsize : strlen(image), file);
    fclose(file);
    record("hipModuleLoadData %s\n", path);
    *module = NULL;
    if (elf) return SUCCESS;

    snprintf(command, sizeof command, "python3 '%s' '%s'", RETARGET, path);
    if (system(command)) return fail(INVALID_IMAGE, "retarget.py failed");
    *module = dlopen(strcat(path, ".so"), RTLD_NOW);
    return *module ? SUCCESS : fail(INVALID_IMAGE, dlerror());
}

int hipModuleGetFunction(Function **function, void *module, const char *name) {
    *function = module ? dlsym(module, name) : NULL;
    if (module && !*function) return fail(INVALID_VALUE, "no such kernel");
    return record("hipModuleGetFunction %s mode=%d\n", name, capture_mode);
}

int hipModuleLaunchKernel(const Function *function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                          unsigned threads, unsigned block_y, unsigned block_z, unsigned shared, size_t stream,
                          void **arguments, void **extra) {
    record("hipModuleLaunchKernel grid=%ux%ux%u block=%ux%ux%u shared=%u stream=%zu mode=%d\n", blocks, grid_y,
           grid_z, threads, block_y, block_z, shared, stream, capture_mode);
    if (!function || threads != function->threads || extra) return fail(INVALID_VALUE, "not this kernel's launch");
    const char *fault = run_grid(function->entry, arguments, blocks, threads, function->wave_size);
    return fault ? fail(LAUNCH_FAILURE, fault) : SUCCESS;
}
