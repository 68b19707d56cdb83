// Runs a kernel that retarget.py has compiled for the host.

#include <stdint.h>

// Calls the kernel for one thread, given a pointer to each argument.
typedef void Entry(void **arguments);

// Runs the whole grid. Gives the first fault, or NULL.
const char *run_grid(Entry *entry, void **arguments, uint32_t blocks, uint32_t threads, uint32_t wave_size);
