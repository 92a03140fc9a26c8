/* An operator's two phases.
 *
 * Programs repeat their calls, so the requests that Python has accepted in this epoch are kept.
 * A first phase that is among them needs no request at all, and a second phase on a stream that
 * is among them is posted without a wait. */
#include <pthread.h>
#include <string.h>

#include "shim.h"

/* An executor's words, which the operator's arguments follow. From LENGTH on they are a request. */
enum { DEVICE, EPOCH, REPEATABLE, LENGTH, PHASE, WORKSPACE, SIZE, STREAM, OPERATOR };
enum { BUCKETS = 1 << 14, MOST_KEPT = 1 << 15 };

typedef struct accepted {
    struct accepted *next;
    int64_t device;
    size_t count;
    int64_t words[];
} accepted;

OPW_DEFINE_LOCK
static accepted *buckets[BUCKETS];
static size_t kept;
static int64_t kept_epoch;

static accepted **bucket_of(const int64_t *words, size_t count) {
    uint64_t hash = 0;
    for (size_t i = 0; i < count; i++)
        hash = ((hash << 5 | hash >> 59) ^ (uint64_t)words[i]) * UINT64_C(0x9e3779b97f4a7c15);
    return &buckets[(hash >> 40) % BUCKETS];
}

static bool recall(const int64_t *words, size_t count, int64_t epoch, int64_t *device) {
    pthread_mutex_lock(&lock);
    accepted *entry = epoch == kept_epoch ? *bucket_of(words, count) : NULL;
    while (entry && (entry->count != count || memcmp(entry->words, words, count * sizeof *words)))
        entry = entry->next;
    if (entry) *device = entry->device;
    pthread_mutex_unlock(&lock);
    return entry;
}

static void forget_all(void) {
    for (accepted **bucket = buckets; kept; bucket++) {
        for (accepted *entry; (entry = *bucket); kept--) {
            *bucket = entry->next;
            free(entry);
        }
    }
}

static void keep(const int64_t *words, size_t count, int64_t epoch, int64_t device) {
    pthread_mutex_lock(&lock);
    if (epoch > kept_epoch || kept == MOST_KEPT) forget_all();
    if (epoch > kept_epoch) kept_epoch = epoch;
    accepted *entry = epoch == kept_epoch ? malloc(sizeof *entry + count * sizeof *words) : NULL;
    if (entry) {
        accepted **bucket = bucket_of(words, count);
        *entry = (accepted){*bucket, device, count};
        memcpy(entry->words, words, count * sizeof *words);
        *bucket = entry;
        kept++;
    }
    pthread_mutex_unlock(&lock);
}

void opw_begin_first_phase(opw_words *request, int64_t number) {
    int64_t head[OPERATOR + 1] = {[OPERATOR] = number};
    opw_begin(request);
    opw_put_all(request, head, OPERATOR + 1);
}

static aclnnStatus check(const char *function, int64_t *words, size_t count) {
    int64_t epoch = opw_epoch();
    if (!recall(words + OPERATOR, count - OPERATOR, epoch, &words[DEVICE])) {
        /* The two words before the operator's are free to head the request. */
        opw_reply reply;
        words[OPERATOR - 1] = OPW_FIRST_PHASE;
        int status = opw_ask(function, words + OPERATOR - 2, count - OPERATOR + 2, &reply);
        if (status) return status;
        words[DEVICE] = reply.values[0].integer;
        epoch = reply.values[1].integer;
        keep(words + OPERATOR, count - OPERATOR, epoch, words[DEVICE]);
    }
    words[EPOCH] = epoch;
    return ACLNN_SUCCESS;
}

aclnnStatus opw_first_phase(const char *function, opw_words *request, uint64_t *size,
                            aclOpExecutor **executor) {
    aclnnStatus status;
    if (!size || !executor)
        status = opw_refuse(ACLNN_ERR_PARAM_NULLPTR, function, "workspaceSize or executor is null");
    else if (request->broken)
        status = opw_refuse(ACLNN_ERR_INNER_CREATE_EXECUTOR, function, "an argument is too long");
    else
        status = check(function, request->data, request->count);
    if (status) {
        opw_end(request);
        return status;
    }
    *size = 0;
    *executor = opw_create(function, OPW_EXECUTOR, request);
    return *executor ? ACLNN_SUCCESS : ACLNN_ERR_INNER_CREATE_EXECUTOR;
}

static aclnnStatus launch(const char *function, aclOpExecutor *executor, opw_words *held) {
    int64_t *words = held->data, epoch = opw_epoch(), unused;
    /* An operator's number is never negative, so this is no first phase's key. */
    int64_t route[] = {
        OPW_SECOND_PHASE, words[DEVICE], words[WORKSPACE], words[SIZE], words[STREAM]};
    size_t length = sizeof route / sizeof *route;
    if (words[EPOCH] == epoch && recall(route, length, epoch, &unused))
        return opw_post(function, words + LENGTH, held->count - LENGTH);
    opw_reply reply;
    int status = opw_ask(function, words + LENGTH, held->count - LENGTH, &reply);
    if (status) return status;
    keep(route, length, reply.values[1].integer, 0);
    opw_write(OPW_EXECUTOR, executor, EPOCH, reply.values[1].integer);
    return ACLNN_SUCCESS;
}

aclnnStatus opw_second_phase(const char *function, int64_t number, void *workspace, uint64_t size,
                             aclOpExecutor *executor, aclrtStream stream) {
    aclnnStatus status;
    opw_words held;
    opw_begin(&held);
    if (!opw_read(OPW_EXECUTOR, executor, &held)) {
        status = opw_refuse_handle(function, executor);
    } else if (held.broken) {
        status = opw_refuse(ACLNN_ERR_INNER, function, "the host is out of memory");
    } else if (held.data[OPERATOR] != number) {
        status = opw_refuse(ACLNN_ERR_PARAM_INVALID, function, "executor is another operator's");
    } else {
        held.data[PHASE] = OPW_SECOND_PHASE;
        held.data[WORKSPACE] = size ? (int64_t)workspace : 0;
        held.data[SIZE] = (int64_t)size;
        held.data[STREAM] = (int64_t)stream;
        status = launch(function, executor, &held);
        if (!status && !held.data[REPEATABLE]) opw_destroy(NULL, OPW_EXECUTOR, executor);
    }
    opw_end(&held);
    return status;
}

aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor *executor) {
    if (!executor) return opw_refuse(ACLNN_ERR_INNER_NULLPTR, __func__, "executor is null");
    if (opw_write(OPW_EXECUTOR, executor, REPEATABLE, true)) return ACLNN_SUCCESS;
    return opw_refuse_handle(__func__, executor);
}

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor *executor) {
    return opw_destroy(__func__, OPW_EXECUTOR, executor);
}
