/* Runs a grid one block at a time, from the last. Threads that meet at barriers are coroutines. */

#include <ucontext.h>

struct Dimensions { unsigned x, y; };
extern "C" { Dimensions threadIdx, blockIdx, blockDim; }

static const int MOST_THREADS = 1024, STACK_BYTES = 1 << 15;
static ucontext_t scheduler, threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static bool has_ended[MOST_THREADS];
static void (*kernel)(const void *);
static const void *arguments;

extern "C" void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

static void run_thread() {
    kernel(arguments);
    has_ended[threadIdx.x] = true;
}

static void run_in_step() {
    for (unsigned t = 0; t < blockDim.x; t++) {
        getcontext(&threads[t]);
        threads[t].uc_stack = {.ss_sp = stacks[t], .ss_size = STACK_BYTES};
        threads[t].uc_link = &scheduler;
        makecontext(&threads[t], run_thread, 0);
        has_ended[t] = false;
    }
    for (unsigned left = blockDim.x; left;)
        for (unsigned t = blockDim.x; t--;)
            if (!has_ended[t]) {
                threadIdx.x = t;
                swapcontext(&scheduler, &threads[t]);
                left -= has_ended[t];
            }
}

extern "C" void run_grid(void (*entry)(const void *), const void *given, int wide, int tall, int size,
                         int has_barriers) {
    kernel = entry, arguments = given, blockDim.x = size;
    for (blockIdx.y = tall; blockIdx.y--;)
        for (blockIdx.x = wide; blockIdx.x--;)
            if (has_barriers) run_in_step();
            else for (threadIdx.x = size; threadIdx.x--;) kernel(arguments);
}
