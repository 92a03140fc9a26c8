/* Growing lists of words, which stay on the stack while they are short. */
#include <string.h>

#include "shim.h"

enum { MOST_WORDS = 1 << 24 };

void opw_begin(opw_words *words) {
    words->data = words->first;
    words->count = 0;
    words->capacity = sizeof words->first / sizeof *words->first;
    words->broken = false;
}

void opw_end(opw_words *words) {
    if (words->data != words->first) free(words->data);
}

void opw_put_all(opw_words *words, const int64_t *values, size_t count) {
    if (count > MOST_WORDS - words->count) words->broken = true;
    if (words->broken || !count) return;
    if (words->count + count > words->capacity) {
        size_t capacity = 2 * (words->count + count);
        int64_t *data = malloc(capacity * sizeof *data);
        if (!data) {
            words->broken = true;
            return;
        }
        memcpy(data, words->data, words->count * sizeof *data);
        opw_end(words);
        words->data = data;
        words->capacity = capacity;
    }
    memcpy(words->data + words->count, values, count * sizeof *values);
    words->count += count;
}

void opw_put(opw_words *words, int64_t value) { opw_put_all(words, &value, 1); }

void opw_put_double(opw_words *words, double value) {
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    opw_put(words, bits);
}

void opw_put_text(opw_words *words, const char *text) {
    opw_put(words, text ? (int64_t)strlen(text) : OPW_NULL);
    while (text && *text) opw_put(words, (unsigned char)*text++);
}
