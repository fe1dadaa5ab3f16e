/* Cases of the calls in pool.h. `calls CASE` runs one in an empty directory. */

#define _GNU_SOURCE
#include <errno.h>
#include <farlane/pool.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <threads.h>
#include <unistd.h>

#include "require.h"

#define FAILS(call, code) REQUIRE((call) && farlane_pool_error_code() == FARLANE_POOL_##code)

struct link { struct link *next; char text[4000]; };

static farlane_pool *open_pool(const char *path)
{
    farlane_pool *pool = farlane_pool_open(path, FARLANE_POOL_CREATE | FARLANE_POOL_AUDIT);
    REQUIRE(pool);
    return pool;
}

static struct link **root(farlane_pool *pool) { return (struct link **)farlane_pool_root(pool, "root", 1); }

static struct link *make(farlane_pool *pool, const char *text, struct link *next)
{
    farlane_pool_enter(pool);
    struct link *link = malloc(sizeof *link);
    farlane_pool_leave(pool);
    if (link) {
        link->next = next;
        strcpy(link->text, text);
    }
    return link;
}

static int length(const struct link *link) { return link ? 1 + length(link->next) : 0; }

/* Closes and opens it, at another address if it can be. */
static farlane_pool *reopen(farlane_pool *pool, const char *path)
{
    char *start = (char *)root(pool) - (uintptr_t)root(pool) % 4096;
    farlane_pool_close(pool);
#ifdef __FARLANE_COMPILED__
    REQUIRE(mmap(start, 1, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
#endif
    (void)start;
    return open_pool(path);
}

static void misuse(void)
{
    FAILS(!farlane_pool_open("missing", 0) && errno == ENOENT, ESYSTEM);
    FAILS(!farlane_pool_open("/proc/self/exe", FARLANE_POOL_READ_ONLY), EFOREIGN);
    FAILS(!farlane_pool_open("a", 1u << 20), EINVALID);
    FAILS(farlane_pool_commit(NULL), EINVALID);
    farlane_pool *pool = open_pool("a");
    FAILS(!farlane_pool_open("a", 0), EBUSY);
    FAILS(farlane_pool_leave(pool), EINVALID);
    FAILS(farlane_pool_resume(), EINVALID);
    FAILS(!farlane_pool_root(pool, NULL, 1), EINVALID);
    REQUIRE(root(pool) == root(pool) && !*root(pool));
    FAILS(!farlane_pool_root(pool, "root", 2), ELAYOUT);
    REQUIRE(strstr(farlane_pool_error(), "has layout 1, and this program expects 2"));
    REQUIRE(farlane_pool_remove_root(pool, "root", 1) == 0 && farlane_pool_root(pool, "root", 2));
    farlane_pool_close(pool);
    FAILS(farlane_pool_commit(pool), EINVALID);
    FAILS(farlane_pool_commit(farlane_pool_open("a", FARLANE_POOL_READ_ONLY)), EINVALID);
}

static void rollback(void)
{
    farlane_pool *pool = open_pool("a");
    *root(pool) = make(pool, "kept", NULL);
    REQUIRE(farlane_pool_commit(pool) == 0);
    strcpy((*root(pool))->text, "lost");
    for (int count = 0; count < 5000; count++)
        *root(pool) = make(pool, "lost", *root(pool));
    REQUIRE(farlane_pool_rollback(pool) == 0);
    REQUIRE(length(*root(pool)) == 1 && strcmp((*root(pool))->text, "kept") == 0);
    *root(pool) = make(pool, "never committed", *root(pool));
    REQUIRE(length(*root(reopen(pool, "a"))) == 1);
}

static void several_pools(void)
{
    farlane_pool *a = open_pool("a"), *b = open_pool("b");
    *root(a) = *root(b) = make(a, "in a", make(b, "in b", make(a, "in a too", NULL)));
    REQUIRE(farlane_pool_commit(a) == 0 && farlane_pool_commit(b) == 0);
    /* The other is now the first to be open. */
    farlane_pool_close(a);
    b = reopen(b, "b");
    a = open_pool("a");
    REQUIRE(*root(a) == *root(b) && length(*root(b)) == 3);
    REQUIRE(strcmp((*root(b))->next->text, "in b") == 0);
}

static void the_kernel_writes(void)
{
    farlane_pool *pool = open_pool("a");
    *root(pool) = make(pool, "before", NULL);
    REQUIRE(farlane_pool_commit(pool) == 0);
    REQUIRE(read(open("/proc/self/comm", O_RDONLY), (*root(pool))->text, 6) == 6);
    REQUIRE(farlane_pool_commit(pool) == 0);
    REQUIRE(strcmp((*root(reopen(pool, "a")))->text, "calls\n") == 0);
}

static void scopes(void)
{
    farlane_pool *pool = open_pool("a");
    char *volatile outside = strdup("outside"), *volatile line = NULL;
    size_t room = 0;
    farlane_pool_enter(pool);
    FILE *file = fopen("/proc/self/comm", "r");
    REQUIRE(getline((char **)&line, &room, file) > 0);
    outside = realloc(outside, 1 << 20);
    farlane_pool_pause();
    char *volatile paused = strdup("paused");
    farlane_pool_resume();
    char *volatile inside = aligned_alloc(1 << 16, 1 << 16);
    REQUIRE((uintptr_t)inside % (1 << 16) == 0 && malloc_usable_size(inside) >= 1 << 16);
    /* What is outside the pool outlives it. */
    farlane_pool_close(pool);
    free(inside);
    REQUIRE(fclose(file) == 0 && !strcmp(outside, "outside") && !strcmp(paused, "paused") && *line == 'c');
}

static int churn(void *list)
{
    struct link **head = list;
    for (int count = 0; count < 30000; count++) {
        struct link *link = malloc(sizeof(void *) + (size_t)count % 300);
        *(struct link **)link = *head;
        *head = link;
        if (count % 3 > 0) {
            *head = *(struct link **)link;
            free(link);
        }
    }
    return 0;
}

static void threads(void)
{
    const char *names[] = {"0", "1", "2", "3", "4", "5", "6", "7"};
    farlane_pool *pool = open_pool("a");
    thrd_t threads[8];
    farlane_pool_enter(pool);
    for (int index = 0; index < 8; index++)
        thrd_create(&threads[index], churn, farlane_pool_root(pool, names[index], 1));
    for (int index = 0; index < 8; index++)
        thrd_join(threads[index], NULL);
    REQUIRE(farlane_pool_commit(pool) == 0);
    pool = reopen(pool, "a");
    for (int index = 0; index < 8; index++)
        REQUIRE(length(*farlane_pool_root(pool, names[index], 1)) == 10000);
}

static void forking(void)
{
    farlane_pool *pool = open_pool("a");
    *root(pool) = make(pool, "the parent's", NULL);
    struct link *link = *root(pool);
    farlane_pool_enter(pool);
    int status;
    if (fork() == 0) {
        REQUIRE(strcmp(link->text, "the parent's") == 0 && strdup(link->text));
        FAILS(farlane_pool_commit(pool), EINVALID);
        exit(0);
    }
    REQUIRE(wait(&status) > 0 && status == 0 && farlane_pool_commit(pool) == 0);
}

static void a_readers_child(void)
{
    int ready[2], status;
    farlane_pool *pool = open_pool("a");
    *root(pool) = make(pool, "first", NULL);
    REQUIRE(farlane_pool_commit(pool) == 0 && pipe(ready) == 0);
    farlane_pool_close(pool);
    struct link *link = *root(pool = farlane_pool_open("a", FARLANE_POOL_READ_ONLY));
    if (fork() == 0)
        exit(read(ready[0], &status, 1) != 1 || strcmp(link->text, "first"));
    farlane_pool_close(pool);
    strcpy((*root(pool = open_pool("a")))->text, "second");
    REQUIRE(farlane_pool_commit(pool) == 0 && write(ready[1], "", 1) == 1);
    REQUIRE(wait(&status) > 0 && status == 0);
}

static void closed_output(void)
{
    close(1);
    close(2);
    open_pool("a");
    REQUIRE(write(1, "x", 1) < 0 && write(2, "x", 1) < 0);
}

/* It ends with ENOMEM, after which all that was made commits, and can be freed and made again. */
static void fill(farlane_pool *pool)
{
    int count = 0;
    for (struct link *link; (link = make(pool, "filler", *root(pool))); count++)
        *root(pool) = link;
    FAILS(count > 500 && errno == ENOMEM, EFULL);
    REQUIRE(farlane_pool_commit(pool) == 0);
    pool = reopen(pool, "a");
    REQUIRE(length(*root(pool)) == count);
    for (struct link *link; (link = *root(pool)); free(link))
        *root(pool) = link->next;
    REQUIRE(farlane_pool_commit(pool) == 0);
    REQUIRE((*root(pool) = make(pool, "again", NULL)) && farlane_pool_commit(pool) == 0);
}

static void full_pool(void)
{
    farlane_pool *pool = open_pool("a");
    farlane_pool_limit(pool, 8 << 20);
    fill(pool);
}

static void full_disk(void) { fill(open_pool("a")); }

static void full_quota(void)
{
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){8 << 20, 8 << 20});
    fill(open_pool("a"));
}

static void address_taken(void)
{
    farlane_pool *pool = open_pool("a");
    char *start = (char *)root(pool) - (uintptr_t)root(pool) % 4096;
    farlane_pool_close(pool);
    REQUIRE(mmap(start, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == start);
    FAILS(!farlane_pool_open("a", 0), EADDRESS);
    REQUIRE(*start == 0);
}

static void freeing_twice(void)
{
    farlane_pool *pool = open_pool("a");
    struct link *volatile link = make(pool, "", NULL);
    free(link);
    free(link);
}

int main(int count, char **words)
{
#define CASE(name) if (count == 2 && strcmp(words[1], #name) == 0) return name(), 0
    CASE(misuse);
    CASE(rollback);
    CASE(several_pools);
    CASE(the_kernel_writes);
    CASE(scopes);
    CASE(threads);
    CASE(forking);
    CASE(a_readers_child);
    CASE(closed_output);
    CASE(full_pool);
    CASE(full_disk);
    CASE(full_quota);
    CASE(address_taken);
    CASE(freeing_twice);
    return 2;
}
