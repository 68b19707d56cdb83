// The execution model behind the stand-in for HIP: one block at a time, with a coroutine for each lane.
//
// Each wave runs as far ahead of the next as the block's barriers allow, and each lane as far ahead of the next as
// the wave's instructions allow, so a missing barrier gives wrong values. Shared memory starts out as NaNs.

#include "waves.h"

#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <ucontext.h>

enum { MAX_THREADS = 1024, STACK_BYTES = 1 << 20, MAX_ELEMENTS = 1024 };

// A matrix instruction. `places` holds, for A, B and D in turn and by lane and slot, the element's index in a
// row-major array of [block][m][k], [block][n][k] or [block][m][n].
typedef struct {
    int32_t blocks, side, k, factor_slots, sum_slots;
    int32_t places[];
} Table;

// Why a lane has stopped.
typedef enum { ENDED, BLOCK_BARRIER, WAVE_BARRIER, PERMUTE, MULTIPLY } Stop;

typedef struct {
    ucontext_t context;
    Stop stop;
    // For PERMUTE.
    uint32_t source, sent, received;
    // For MULTIPLY: the slots of A and B, and those of C, which become D's.
    const Table *table;
    double *operands[3];
} Lane;

_Alignas(1024) char standin_shared[160 << 10];

static char stacks[MAX_THREADS][STACK_BYTES];
static Lane lanes[MAX_THREADS];
static ucontext_t scheduler;
static Entry *entry;
static void **arguments;
static uint32_t packet[16], block, thread;
static const char *fault;

static void stop(Stop why) {
    lanes[thread].stop = why;
    swapcontext(&lanes[thread].context, &scheduler);
}

uint32_t standin_workitem_id_x(void) { return thread; }
uint32_t standin_workgroup_id_x(void) { return block; }
void *standin_dispatch_ptr(void) { return packet; }
void standin_sched_barrier(uint32_t mask) {}
void standin_s_barrier(void) { stop(BLOCK_BARRIER); }
void standin_wave_barrier(void) { stop(WAVE_BARRIER); }

uint32_t standin_ds_bpermute(uint32_t byte, uint32_t value) {
    lanes[thread].source = byte / 4;
    lanes[thread].sent = value;
    stop(PERMUTE);
    return lanes[thread].received;
}

uint32_t standin_readfirstlane(uint32_t value) { return standin_ds_bpermute(0, value); }

void standin_multiply(const Table *table, double *a, double *b, double *sum) {
    lanes[thread].table = table;
    memcpy(lanes[thread].operands, (double *[]){a, b, sum}, sizeof lanes->operands);
    stop(MULTIPLY);
}

// As the hardware does for a raw buffer, this checks a wide store one word at a time.
void standin_buffer_store(const char *data, uint32_t bytes, const uint32_t resource[4], uint32_t offset,
                          uint32_t flags) {
    if (resource[3] != flags) fault = "a buffer resource has another target's flags";
    if (resource[1] >> 16) fault = "a buffer resource has a stride";
    char *base = (char *)((uint64_t)resource[1] << 32 | resource[0]);
    uint64_t piece = bytes < 4 ? bytes : 4;
    for (uint64_t done = 0; !fault && done < bytes && offset + done + piece <= resource[2]; done += piece) {
        if ((uint64_t)(base + offset) % bytes) fault = "a buffer store is misaligned";
        else memcpy(base + offset + done, data + done, piece);
    }
}

static void multiply(Lane *wave, uint32_t size) {
    const Table *table = wave->table;
    const int32_t *place = table->places;
    double factors[2][MAX_ELEMENTS];
    bool is_set[2][MAX_ELEMENTS] = {0};
    for (int which = 0; which < 2; which++)
        for (Lane *lane = wave; lane < wave + size; lane++)
            for (int slot = 0; slot < table->factor_slots; slot++, place++) {
                double *element = &factors[which][*place], *held = &lane->operands[which][slot];
                if (is_set[which][*place] && memcmp(element, held, sizeof *held))
                    fault = "lanes that repeat a factor's element disagree";
                *element = *held;
                is_set[which][*place] = true;
            }
    for (Lane *lane = wave; lane < wave + size; lane++)
        for (int slot = 0; slot < table->sum_slots; slot++, place++) {
            int row = *place / table->side, column = row - row % table->side + *place % table->side;
            for (int k = 0; k < table->k; k++)
                lane->operands[2][slot] += factors[0][row * table->k + k] * factors[1][column * table->k + k];
        }
}

// Runs a wave up to the block's next barrier, and says whether it has got to one.
static bool run_wave(Lane *wave, uint32_t size) {
    while (!fault && wave->stop != ENDED) {
        for (thread = wave - lanes; lanes + thread < wave + size; thread++) {
            swapcontext(&scheduler, &lanes[thread].context);
            if (lanes[thread].stop != wave->stop) fault = "a wave's lanes reach different collective instructions";
        }
        if (wave->stop == BLOCK_BARRIER) return true;
        if (wave->stop == MULTIPLY && !fault) multiply(wave, size);
        if (wave->stop == PERMUTE)
            for (Lane *lane = wave; lane < wave + size; lane++) lane->received = wave[lane->source % size].sent;
    }
    return false;
}

static void run_lane(void) {
    entry(arguments);
    stop(ENDED);
}

static void start_lane(uint32_t index) {
    Lane *lane = &lanes[index];
    getcontext(&lane->context);
    lane->context.uc_stack = (stack_t){.ss_sp = stacks[index], .ss_size = STACK_BYTES};
    makecontext(&lane->context, run_lane, 0);
    lane->stop = BLOCK_BARRIER;
}

const char *run_grid(Entry *kernel, void **given, uint32_t blocks, uint32_t threads, uint32_t wave_size) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
    entry = kernel, arguments = given, fault = NULL;
    packet[3] = blocks * threads;
    for (block = 0; block < blocks && !fault; block++) {
        memset(standin_shared, 0xFF, sizeof standin_shared);
        for (uint32_t index = 0; index < threads; index++) start_lane(index);
        for (bool is_waiting = true; is_waiting;) {
            is_waiting = false;
            for (Lane *wave = lanes; wave < lanes + threads; wave += wave_size)
                is_waiting |= run_wave(wave, wave_size);
        }
    }
    const char *found = fault;
    pthread_mutex_unlock(&turn);
    return found;
}

// What LLVM calls to round to bf16, which older C runtimes lack. The result is the low half of its register.
float __truncsfbf2(float number) {
    uint32_t bits;
    memcpy(&bits, &number, 4);
    bits = number != number ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    memcpy(&number, &bits, 4);
    return number;
}
