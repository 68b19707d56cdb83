// Makes Mesa's ANV find an Intel GPU with the PCI identifier in $PCI_ID, so that it compiles shaders. Nothing runs.
// Debian has such a shim for other makers' GPUs only. The device's file is /dev/null.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

// libdrm's records of a device and of its kernel driver.
static char *nodes[] = {"/dev/null", "/dev/null", "/dev/null"};
static uint16_t address[4], identity[5] = {0x8086};
static struct { char **nodes; int available, bus; void *address, *identity; } device = {nodes, 4, 0, address, identity};
static struct { int numbers[3], length; char *name; char rest[32]; } version = {{1, 6, 0}, 4, "i915"};

int drmGetDevice2(int file, uint32_t flags, void **found) {
    identity[1] = strtol(getenv("PCI_ID"), NULL, 16);
    return *found = &device, 0;
}
int drmGetDevices2(uint32_t flags, void **found, int room) { return found ? 1 + drmGetDevice2(0, 0, found) : 1; }
void *drmGetVersion(int file) { return &version; }
void drmFreeDevices(void **found, int count) {}
void drmFreeDevice(void **found) {}
void drmFreeVersion(void *version) {}

// The device's memory is the host's.
void *mmap64(void *at, size_t bytes, int access, int flags, int file, off64_t offset) {
    void *(*real)(void *, size_t, int, int, int, off64_t) = dlsym(RTLD_NEXT, "mmap64");
    struct stat status;
    if (fstat(file, &status) || status.st_rdev != makedev(1, 3)) return real(at, bytes, access, flags, file, offset);
    return real(at, bytes, access, (flags & MAP_FIXED) | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

// Answers a drm_i915_query_item: six subslices of 16 EUs, one engine, and 16 GiB.
static void query(void *argument) {
    struct { uint64_t id; int32_t length; uint32_t flags; void *data; } *item = argument;
    static const uint16_t topology[] = {0, 1, 6, 16, 1, 1, 2, 2, 0x3F01, -1, -1, -1, -1, -1, -1};
    static const uint64_t engines[9] = {1}, regions[13] = {1, 0, 0, 16UL << 30, 16UL << 30};
    static const struct { const void *data; int length; } answers[8] = {
        [1] = {topology, sizeof topology}, [2] = {engines, sizeof engines},
        [4] = {regions, sizeof regions},   [6] = {topology, sizeof topology},
    };
    if (item->id >= 8 || !answers[item->id].data) item->length = -EINVAL;
    else if (!item->length) item->length = answers[item->id].length;
    else memcpy(item->data, answers[item->id].data, answers[item->id].length);
}

int ioctl(int file, unsigned long request, ...) {
    enum { GET_CAP = 0x0C, GETPARAM = 0x46, GEM_CREATE = 0x5B, CONTEXT_CREATE = 0x6D, CONTEXT_GETPARAM = 0x74,
           QUERY = 0x79, GEM_CREATE_EXT = 0x7C, SYNCOBJ_CREATE = 0xBF, SYNCOBJ_QUERY = 0xCB };
    enum { CHIPSET_ID = 4, MMAP_GTT_VERSION = 40, TIMESTAMP_FREQUENCY = 51 };
    va_list rest;
    va_start(rest, request);
    uint64_t *longs = va_arg(rest, void *);
    va_end(rest);
    if ((request >> 8 & 255) != 'd') return ((int (*)(int, unsigned long, ...))dlsym(RTLD_NEXT, "ioctl"))(file, request, longs);

    static uint32_t handles;
    uint32_t *words = (uint32_t *)longs;
    switch (request & 255) {
    case GET_CAP: longs[1] = 1; break;
    case GETPARAM:
        *(int *)longs[1] = words[0] == CHIPSET_ID ? identity[1]
                         : words[0] == MMAP_GTT_VERSION ? 4
                         : words[0] == TIMESTAMP_FREQUENCY ? 19200000 : 1;
        break;
    case GEM_CREATE: case GEM_CREATE_EXT: words[2] = ++handles; break;
    case CONTEXT_CREATE: case SYNCOBJ_CREATE: words[0] = ++handles; break;
    case CONTEXT_GETPARAM: longs[2] = 1UL << 48; break;
    case QUERY: query((void *)longs[1]); break;
    // All work has always ended.
    case SYNCOBJ_QUERY: for (uint32_t index = 0; index < words[4]; index++) ((uint64_t *)longs[1])[index] = 1UL << 40;
    }
    return 0;
}
