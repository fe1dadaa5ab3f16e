/* The frame of a judge, which creates a structure, and extends and describes it in three runs.
 *
 * `judge POOL RUN [ADDRESS...]` is one of those runs, with those addresses taken. `judge` alone
 * does all three in ordinary memory, and must print the same. */

#include <farlane/pool.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "../programs/require.h"

static void *create(void);
static void extend(void *state);
static void describe(void *state);

static uint64_t seed, digest;

static inline unsigned below(unsigned limit)
{
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (unsigned)(seed >> 33) % limit;
}

static inline void mix(uint64_t number) { digest = (digest ^ number) * 0x100000001b3u + 1; }

static inline void mix_text(const char *text)
{
    do
        mix((uint64_t)*text);
    while (*text++);
}

/* Prints what was mixed since the last. */
static inline void show(const char *name)
{
    printf("%s %016" PRIx64 "\n", name, digest);
    digest = 0;
}

static void judge(void **root, int run)
{
    seed = (uint64_t)run;
    if (!*root)
        *root = create();
    describe(*root);
    extend(*root);
    describe(*root);
}

int main(int count, char **words)
{
    if (count == 1) {
        void *state = NULL;
        for (int run = 0; run < 3; run++)
            judge(&state, run);
        return 0;
    }
    for (int index = 3; index < count; index++)
        mmap((void *)(strtoull(words[index], NULL, 0) & ~0xffffull), 1, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    farlane_pool *pool = farlane_pool_open(words[1], FARLANE_POOL_CREATE);
    void **root = pool ? farlane_pool_root(pool, "state", 1) : NULL;
    REQUIRE(root);
    fprintf(stderr, "%p\n", (void *)root);
    farlane_pool_enter(pool);
    judge(root, atoi(words[2]));
    farlane_pool_leave(pool);
    return farlane_pool_commit(pool);
}
