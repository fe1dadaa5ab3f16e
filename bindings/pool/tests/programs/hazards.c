/* What could corrupt a pool unseen. `hazards POOL CASE` stores one kind, and commits. */

#include <farlane/pool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "require.h"

struct record { void *pointer; uint64_t numbers[3]; };

static __attribute__((noinline)) void copy_bytes(volatile char *to, const char *from, size_t length)
{
    while (length--)
        *to++ = *from++; /* bytes */
}

/* The bits of an address, as a number that the compiler knows nothing of. */
static uint64_t bits(void *pointer)
{
    char text[32];
    snprintf(text, sizeof text, "%p", pointer);
    return strtoull(text, NULL, 16);
}

static void look_alikes(struct record *record)
{
    uint64_t address = bits(record);
    struct record local = {record, {address, address + 8, bits((void *)look_alikes)}};
    union { void *pointer; uint64_t number; } word = {.number = address};
    struct record *volatile source = &local;
    memcpy(record, source, sizeof local);
    memcpy(&record[1].numbers[0], &word, sizeof word);
    record[1].numbers[1] = address;
    record[2] = *source;
    printf("%llx\n", (unsigned long long)address);
}

int main(int count, char **words)
{
    farlane_pool *pool = farlane_pool_open(words[1], FARLANE_POOL_CREATE);
    REQUIRE(pool && count == 3);
    struct record **root = (struct record **)farlane_pool_root(pool, "records", 1), *record = *root;
    void *outside = malloc(1);
    farlane_pool_enter(pool);
    if (!record)
        record = *root = calloc(3, sizeof *record);
    struct record local = {record, {0}};
    volatile uint64_t tag = 1ull << 50;

    if (strcmp(words[2], "look_alikes") == 0)
        look_alikes(record);
    if (strcmp(words[2], "show") == 0) {
        REQUIRE(record[0].pointer == record && record[2].pointer == record);
        printf("%llx\n", (unsigned long long)record[0].numbers[0]);
        REQUIRE(record[0].numbers[1] == record[0].numbers[0] + 8 && record[0].numbers[2] >> 56 == 0);
        REQUIRE(record[1].numbers[0] == record[0].numbers[0] && record[1].numbers[1] == record[0].numbers[0]);
        REQUIRE(memcmp(&record[0], &record[2], sizeof *record) == 0);
    }
    if (strcmp(words[2], "heap") == 0)
        record->pointer = outside; /* heap */
    if (strcmp(words[2], "stack") == 0)
        record->pointer = &local; /* stack */
    if (strcmp(words[2], "bytes") == 0)
        copy_bytes((char *)record, (char *)&local, sizeof local);
    if (strcmp(words[2], "tag") == 0)
        record->pointer = (char *)record + tag; /* tag */
    if (strcmp(words[2], "copied") == 0) {
        struct record *volatile source = &local;
        local.pointer = outside;
        *record = *source;
    }
    if (strcmp(words[2], "library") == 0)
        strtol(strdup("1 2"), (char **)&record->pointer, 10);
    if (strcmp(words[2], "freed") == 0) {
        void *volatile *object = malloc(64), *volatile after = malloc(1);
        object[3] = outside;
        free((void *)object);
        record->pointer = after;
    }
    if (strcmp(words[2], "cleared") == 0) {
        *(void *volatile *)&record->pointer = outside;
        record->pointer = NULL;
    }
    return farlane_pool_commit(pool);
}
