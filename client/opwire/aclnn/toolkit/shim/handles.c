/* The table of handles. A handle is a slot's number and how often the slot has been used, so one
 * that is stale or made up is refused, and never followed. */
#include <pthread.h>
#include <string.h>

#include "shim.h"

typedef struct {
    opw_kind kind; /* 0 while it is free */
    uint32_t uses, next_free;
    size_t count;
    int64_t *words;
} slot;

OPW_DEFINE_LOCK
static slot *slots;
/* The free slots are a list, which ends at `capacity`. */
static uint32_t capacity, first_free;

/* The top bit sets it apart from any address. */
static void *handle_of(uint32_t index) {
    return (void *)(UINT64_C(1) << 63 | (uint64_t)slots[index].uses << 32 | index);
}

static slot *find(opw_kind kind, const void *handle) {
    uint32_t index = (uint32_t)(uintptr_t)handle;
    bool is_live = index < capacity && slots[index].kind == kind && handle_of(index) == handle;
    return is_live ? &slots[index] : NULL;
}

static bool grow(void) {
    uint32_t larger = capacity ? 2 * capacity : 256;
    slot *moved = larger ? realloc(slots, larger * sizeof *slots) : NULL;
    if (!moved) return false;
    for (slots = moved; capacity < larger; capacity++)
        slots[capacity] = (slot){.next_free = capacity + 1};
    return true;
}

void *opw_create(const char *function, opw_kind kind, opw_words *words) {
    void *handle = NULL;
    int64_t *copy = words->broken ? NULL : malloc((words->count + 1) * sizeof *copy);
    pthread_mutex_lock(&lock);
    if (copy && (first_free < capacity || grow())) {
        slot *taken = &slots[first_free];
        taken->kind = kind;
        taken->count = words->count;
        taken->words = memcpy(copy, words->data, words->count * sizeof *copy);
        handle = handle_of(first_free);
        first_free = taken->next_free;
    }
    pthread_mutex_unlock(&lock);
    opw_end(words);
    if (!handle) {
        free(copy);
        opw_refuse(0, function, "a count is too large, or the host is out of memory");
    }
    return handle;
}

bool opw_read(opw_kind kind, const void *handle, opw_words *words) {
    pthread_mutex_lock(&lock);
    slot *found = find(kind, handle);
    if (found) opw_put_all(words, found->words, found->count);
    pthread_mutex_unlock(&lock);
    return found;
}

bool opw_write(opw_kind kind, const void *handle, size_t place, int64_t value) {
    pthread_mutex_lock(&lock);
    slot *found = find(kind, handle);
    if (found) found->words[place] = value;
    pthread_mutex_unlock(&lock);
    return found;
}

aclnnStatus opw_destroy(const char *function, opw_kind kind, const void *handle) {
    pthread_mutex_lock(&lock);
    slot *found = find(kind, handle);
    if (found) {
        free(found->words);
        *found = (slot){.uses = found->uses + 1, .next_free = first_free};
        first_free = (uint32_t)(found - slots);
    }
    pthread_mutex_unlock(&lock);
    if (found || !function) return ACLNN_SUCCESS;
    return opw_refuse_handle(function, handle);
}

aclnnStatus opw_refuse_handle(const char *function, const void *handle) {
    if (!handle) return opw_refuse(ACLNN_ERR_PARAM_NULLPTR, function, "the handle is null");
    return opw_refuse(ACLNN_ERR_PARAM_INVALID, function,
                      "the handle is spent or destroyed, or is not one of this kind");
}
