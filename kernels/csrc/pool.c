#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>
#if defined(__linux__)
#include <sys/syscall.h>
#endif

/* Long enough to bridge the gap between one kernel and the next, since waking takes as long. */
#define SPIN_NANOSECONDS 400000

#define MOST_RANGES 16
#define LOWEST_PRIORITY 19

/* Each thread starts on a range of its own, so that it meets again the data that its caches kept
 * from the kernel before. It then helps with the others'. */
typedef struct {
    _Alignas(64) _Atomic int64_t next;
    int64_t end;
} task_range;

typedef struct {
    task_function run;
    const void *plan;
    cancel_flag flag;
    _Atomic int *failed;
    int64_t range_count;
    task_range ranges[MOST_RANGES];
} job;

typedef struct {
    struct pool *pool;
    /* The operating system's, where a thread has a priority of its own. */
    _Atomic long id;
} helper;

/* An abandoned one is never freed, since a caller may still be about to try its lock. */
typedef struct pool {
    pthread_mutex_t owner, sleep_lock;
    pthread_cond_t posted;
    job *_Atomic current;
    _Atomic(cancel_flag) serving;
    _Atomic unsigned generation, helping, sleeping;
    int started_threads;
    helper helpers[];
} pool;

static int wanted_threads = 1;
static pool *_Atomic active;
static _Thread_local cancel_flag watched;
/* Of the kernel whose task this thread is running. */
static _Thread_local _Atomic int *failed;

int64_t pool_clock(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

INLINE int is_set(cancel_flag flag) { return flag && *flag; }

static void work(job *j, int thread) {
    for (int64_t turn = 0; turn < j->range_count; turn++) {
        task_range *range = &j->ranges[(thread + turn) % j->range_count];
        for (int64_t task; !is_set(j->flag) && (task = range->next++) < range->end;)
            j->run(j->plan, task, thread);
    }
}

static void await_job(pool *p, unsigned seen) {
    for (int64_t start = pool_clock(); p->generation == seen && pool_clock() - start < SPIN_NANOSECONDS;)
        sched_yield();
    if (p->generation != seen) return;
    pthread_mutex_lock(&p->sleep_lock);
    p->sleeping++;
    while (p->generation == seen) pthread_cond_wait(&p->posted, &p->sleep_lock);
    p->sleeping--;
    pthread_mutex_unlock(&p->sleep_lock);
}

static void wake_helpers(pool *p) {
    p->generation++;
    if (!p->sleeping) return;
    pthread_mutex_lock(&p->sleep_lock);
    pthread_cond_broadcast(&p->posted);
    pthread_mutex_unlock(&p->sleep_lock);
}

static void *help(void *argument) {
    helper *self = argument;
    pool *p = self->pool;
#if defined(__linux__)
    self->id = syscall(SYS_gettid);
#endif
    for (unsigned seen; seen = p->generation, p == active; await_job(p, seen)) {
        p->helping++;
        job *j = p->current;
        if (j) {
            watched = j->flag, failed = j->failed;
            work(j, (int)(self - p->helpers));
        }
        p->helping--;
    }
    return NULL;
}

static void start_helpers(pool *p) {
    /* Signals belong to the interpreter's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; p->started_threads < wanted_threads; p->started_threads++) {
        p->helpers[p->started_threads].pool = p;
        if (pthread_create(&thread, NULL, help, &p->helpers[p->started_threads])) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void share(pool *p, task_function run, const void *plan, int64_t first, int64_t end) {
    if (p->started_threads < wanted_threads) start_helpers(p);
    job j = {run, plan, watched, failed, least(p->started_threads, MOST_RANGES)};
    for (int64_t k = 0; k < j.range_count; k++) {
        j.ranges[k].next = first + ceil_div((end - first) * k, j.range_count);
        j.ranges[k].end = first + ceil_div((end - first) * (k + 1), j.range_count);
    }
    p->serving = j.flag;
    p->current = &j;
    wake_helpers(p);
    work(&j, 0);
    p->current = NULL;
    while (p->helping) {
        /* What a cancelled kernel still waits for is a long library call. */
        if (is_set(j.flag)) usleep(1000);
        sched_yield();
    }
    p->serving = NULL;
}

static void run_tasks(task_function run, const void *plan, int64_t tasks) {
    for (int64_t task = 0; task < tasks && !pool_cancelled(); task++) {
        pool *p = active;
        if (task + 1 < tasks && p && pthread_mutex_trylock(&p->owner) == 0) {
            share(p, run, plan, task, tasks);
            pthread_mutex_unlock(&p->owner);
            return;
        }
        run(plan, task, 0);
    }
}

int pool_run(task_function run, const void *plan, int64_t tasks) {
    _Atomic int has_failed = 0, *outer = failed;
    failed = &has_failed;
    run_tasks(run, plan, tasks);
    failed = outer;
    return has_failed;
}

void pool_fail(void) { *failed = 1; }

void pool_watch(cancel_flag flag) { watched = flag; }

int pool_cancelled(void) { return is_set(watched); }

/* If there is no memory for one, each caller works alone. */
static void open_pool(void) {
    pool *p = calloc(1, sizeof(pool) + wanted_threads * sizeof(helper));
    if (p) {
        p->owner = p->sleep_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
        p->posted = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
        p->started_threads = 1;
    }
    active = p;
}

void pool_abandon(cancel_flag flag) {
    pool *p = active;
    if (!p || p->serving != flag) return;
    for (int k = 1; k < wanted_threads; k++)
        if (p->helpers[k].id) setpriority(PRIO_PROCESS, p->helpers[k].id, LOWEST_PRIORITY);
    open_pool();
    wake_helpers(p); /* to end */
}

void pool_configure(int threads) {
    wanted_threads = threads;
    open_pool();
    pthread_atfork(NULL, NULL, open_pool);
}
