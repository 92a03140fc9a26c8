#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

/* Long enough to bridge the gap between one kernel and the next, since waking takes as long. */
#define SPIN_NANOSECONDS 400000

#define MOST_RANGES 16

/* Each thread starts on a range of its own, so that it meets again the data that its caches kept
 * from the kernel before. It then helps with the others'. */
typedef struct {
    _Alignas(64) _Atomic int64_t next;
    int64_t end;
} task_range;

typedef struct {
    task_function run;
    const void *plan;
    int64_t range_count;
    task_range ranges[MOST_RANGES];
} job;

static int wanted_threads = 1, started_threads = 1;
static pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static job *_Atomic current;
static _Atomic unsigned generation, helping, sleeping;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

static void work(job *j, int thread) {
    for (int64_t turn = 0; turn < j->range_count; turn++) {
        task_range *range = &j->ranges[(thread + turn) % j->range_count];
        for (int64_t task; (task = range->next++) < range->end;) j->run(j->plan, task, thread);
    }
}

static void await_job(unsigned seen) {
    for (int64_t start = now(); generation == seen && now() - start < SPIN_NANOSECONDS;)
        sched_yield();
    if (generation != seen) return;
    pthread_mutex_lock(&sleep_lock);
    sleeping++;
    while (generation == seen) pthread_cond_wait(&posted, &sleep_lock);
    sleeping--;
    pthread_mutex_unlock(&sleep_lock);
}

static void *help(void *thread) {
    for (;;) {
        unsigned seen = generation;
        helping++;
        job *j = current;
        if (j) work(j, (int)(intptr_t)thread);
        helping--;
        await_job(seen);
    }
    return NULL;
}

static void start_helpers(void) {
    /* Signals belong to the interpreter's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; started_threads < wanted_threads; started_threads++) {
        if (pthread_create(&thread, NULL, help, (void *)(intptr_t)started_threads)) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void share(task_function run, const void *plan, int64_t first, int64_t end) {
    if (started_threads < wanted_threads) start_helpers();
    job j = {run, plan, least(started_threads, MOST_RANGES)};
    for (int64_t k = 0; k < j.range_count; k++) {
        j.ranges[k].next = first + ceil_div((end - first) * k, j.range_count);
        j.ranges[k].end = first + ceil_div((end - first) * (k + 1), j.range_count);
    }
    current = &j;
    generation++;
    if (sleeping) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&posted);
        pthread_mutex_unlock(&sleep_lock);
    }
    work(&j, 0);
    current = NULL;
    while (helping) sched_yield();
}

void pool_run(task_function run, const void *plan, int64_t tasks) {
    for (int64_t task = 0; task < tasks; task++) {
        if (task + 1 < tasks && pthread_mutex_trylock(&owner) == 0) {
            share(run, plan, task, tasks);
            pthread_mutex_unlock(&owner);
            return;
        }
        run(plan, task, 0);
    }
}

static void reset_in_child(void) {
    owner = sleep_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    posted = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    started_threads = 1;
    current = NULL;
    helping = sleeping = 0;
}

void pool_configure(int threads) {
    wanted_threads = threads;
    pthread_atfork(NULL, NULL, reset_in_child);
}
