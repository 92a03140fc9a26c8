#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

/* Long enough to bridge the gap between one kernel and the next, since waking takes as long. */
#define SPIN_NANOSECONDS 400000

typedef struct {
    task_function run;
    const void *plan;
    int64_t tasks;
    _Atomic int64_t next;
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
    for (int64_t task; (task = j->next++) < j->tasks;) j->run(j->plan, task, thread);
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

static void share(job *j) {
    if (started_threads < wanted_threads) start_helpers();
    current = j;
    generation++;
    if (sleeping) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&posted);
        pthread_mutex_unlock(&sleep_lock);
    }
    work(j, 0);
    current = NULL;
    while (helping) sched_yield();
}

void pool_run(task_function run, const void *plan, int64_t tasks) {
    for (int64_t task = 0; task < tasks; task++) {
        if (task + 1 < tasks && pthread_mutex_trylock(&owner) == 0) {
            share(&(job){run, plan, tasks, task});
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
