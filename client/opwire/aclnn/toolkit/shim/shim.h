/* What the shim's files share.
 *
 * A request is 64-bit words: its length in bytes after the first word, what is asked for, and the
 * arguments. An operator's pointer argument is a count of words and then those words, or one of
 * OPW_NULL and OPW_DESTROYED. Python sends back an `opw_reply` and then `length` bytes. */
#pragma once

#include "acl/acl.h"
#include "aclnn/aclnn_base.h"

#pragma GCC visibility push(hidden)

enum { OPW_FIRST_PHASE = -1, OPW_SECOND_PHASE = -2 };
enum { OPW_NULL = -1, OPW_DESTROYED = -2 };

typedef struct {
    /* Before it answers, Python may ask to read or write the program's memory at values[0]. */
    int64_t kind;
    int64_t status;
    /* A call that was accepted in an earlier epoch may be refused in this one. */
    int64_t epoch;
    union {
        int64_t integer;
        double real;
    } values[2];
    int64_t length;
} opw_reply;

/* Defines a file's `lock`. A fork waits for it, or the child might find it taken for ever. */
#define OPW_DEFINE_LOCK                                             \
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;        \
    static void take_lock(void) { pthread_mutex_lock(&lock); }      \
    static void release_lock(void) { pthread_mutex_unlock(&lock); } \
    __attribute__((constructor)) static void guard_forks(void) {    \
        pthread_atfork(take_lock, release_lock, release_lock);      \
    }

/* channel.c. `function` names the caller in messages. Both fill in words[0]. */
int opw_refuse(int status, const char *function, const char *reason);
int opw_ask(const char *function, int64_t *words, size_t count, opw_reply *reply);
int opw_post(const char *function, int64_t *words, size_t count);
int64_t opw_epoch(void);

/* words.c. A list that could not grow is `broken`, and takes no more. */
typedef struct {
    int64_t *data;
    size_t count, capacity;
    bool broken;
    int64_t first[256];
} opw_words;

void opw_begin(opw_words *words);
void opw_end(opw_words *words);
void opw_put_all(opw_words *words, const int64_t *values, size_t count);
void opw_put(opw_words *words, int64_t value);
void opw_put_double(opw_words *words, double value);
void opw_put_text(opw_words *words, const char *text);

/* handles.c. A handle stands for a copy of some words. It is not an address. */
typedef enum {
    OPW_TENSOR = 1, OPW_SCALAR, OPW_INT_ARRAY, OPW_TENSOR_LIST, OPW_EXECUTOR
} opw_kind;

/* Ends `words`. Null if there is no room. */
void *opw_create(const char *function, opw_kind kind, opw_words *words);
/* Appends the handle's words, if it is live. */
bool opw_read(opw_kind kind, const void *handle, opw_words *words);
bool opw_write(opw_kind kind, const void *handle, size_t place, int64_t value);
/* With no `function`, a handle that is not live is passed over. */
aclnnStatus opw_destroy(const char *function, opw_kind kind, const void *handle);
aclnnStatus opw_refuse_handle(const char *function, const void *handle);

/* descriptors.c */
void opw_put_tensor(opw_words *words, const aclTensor *tensor);
void opw_put_tensor_list(opw_words *words, const aclTensorList *list);
void opw_put_scalar(opw_words *words, const aclScalar *scalar);
void opw_put_int_array(opw_words *words, const aclIntArray *array);

/* phases.c */
void opw_begin_first_phase(opw_words *request, int64_t number);
aclnnStatus opw_first_phase(const char *function, opw_words *request, uint64_t *size,
                            aclOpExecutor **executor);
aclnnStatus opw_second_phase(const char *function, int64_t number, void *workspace, uint64_t size,
                             aclOpExecutor *executor, aclrtStream stream);

/* From the table of runtime calls. */
aclError opw_aclrtMallocHost(void *hostPtr, size_t size);
aclError opw_aclrtFreeHost(void *hostPtr, size_t *size);

#pragma GCC visibility pop
