/* Commits until it is killed. Each commit follows from its number, which it then prints. */

#include <farlane/pool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "require.h"

enum { KEPT = 48 };

struct entry {
    struct entry *older;
    unsigned number;
    unsigned char bytes[];
};

/* Now and then one is longer than the log, and the pool keeps growing. */
static size_t length(unsigned number)
{
    return number % 23 == 0 ? 1200000 + number * 500 : number * 2654435761u % 20000 + 1;
}

static unsigned verify(const struct entry *newest)
{
    unsigned latest = newest ? newest->number : 0, count = 0;
    for (const struct entry *entry = newest; entry; entry = entry->older, count++) {
        size_t last = length(entry->number) - 1;
        REQUIRE(entry->number == latest - count && entry->bytes[last] == (unsigned char)latest);
        REQUIRE(!last || (entry->bytes[0] == (unsigned char)entry->number &&
                          memcmp(entry->bytes, entry->bytes + 1, last - 1) == 0));
    }
    REQUIRE(count == (latest < KEPT ? latest : KEPT));
    return latest;
}

static void append(struct entry **newest, unsigned number)
{
    struct entry *entry = malloc(sizeof *entry + length(number));
    *entry = (struct entry){*newest, number};
    memset(entry->bytes, (int)number, length(number));
    *newest = entry;
    for (int count = 1; entry; entry = entry->older, count++) {
        entry->bytes[length(entry->number) - 1] = (unsigned char)number;
        if (count == KEPT) {
            free(entry->older);
            entry->older = NULL;
        }
    }
}

/* ledger POOL write | ledger POOL read COUNT */
int main(int count, char **words)
{
    int reads = count > 3;
    farlane_pool *pool = farlane_pool_open(words[1], reads ? FARLANE_POOL_READ_ONLY : FARLANE_POOL_CREATE);
    REQUIRE(pool);
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int left = reads ? atoi(words[3]) : 0; left--;) {
        printf("%u\n", verify(*farlane_pool_root(pool, "ledger", 1)));
        REQUIRE(farlane_pool_refresh(pool) == 0);
    }
    if (reads)
        return 0;
    struct entry **newest = (struct entry **)farlane_pool_root(pool, "ledger", 1);
    farlane_pool_enter(pool);
    for (unsigned number = verify(*newest);;) {
        printf("%u\n", number);
        append(newest, ++number);
        REQUIRE(farlane_pool_commit(pool) == 0);
    }
}
