/* Every operation that C11 has on pointers, with pointers that an earlier run stored. */

#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <threads.h>

#include "judge.h"

enum { COUNT = 64 };

struct pair { int *first, *second; };
struct large { struct pair pairs[4]; char tail[3]; };
struct __attribute__((packed)) packed { char kind; int *pointer; };
struct node { struct node *next; int value; };
union word { int *pointer; uintptr_t number; };

struct state {
    int numbers[COUNT], *cursor, *end, **indirect, *many[COUNT], **grown;
    size_t grown_count;
    uintptr_t as_integer, tagged, both;
    union word as_pointer, as_number;
    struct pair pair;
    struct large large;
    struct packed packed;
    _Atomic(int *) atomic;
    _Atomic(struct node *) stack;
    int *volatile shared;
    int (*function)(int);
    const char *literal;
    void *aligned, *sentinel;
};

static int *global;
static thread_local int *of_thread;

static int doubled(int number) { return 2 * number; }
static int negated(int number) { return -number; }
static int by_value(const void *a, const void *b) { return **(int *const *)a - **(int *const *)b; }

#define APART __attribute__((noinline))
static APART struct pair swapped(struct pair pair) { return (struct pair){pair.second, pair.first}; }
static APART void put(struct large *place, struct large value) { *place = value; }
static APART void *same(void *pointer) { return *(void *volatile *)&pointer; }

static APART struct large rotated(struct large large)
{
    struct pair first = large.pairs[0];
    memmove(large.pairs, large.pairs + 1, 3 * sizeof first);
    large.pairs[3] = first;
    return large;
}

static APART int *last_of(int count, ...)
{
    va_list list;
    int *last = NULL;
    va_start(list, count);
    while (count--)
        last = va_arg(list, int *);
    va_end(list);
    return last;
}

static int *any(struct state *state) { return &state->numbers[below(COUNT)]; }

static int push_many(void *pointer)
{
    struct state *state = pointer;
    for (int value = 0; value < 2000; value++) {
        struct node *node = malloc(sizeof *node);
        *node = (struct node){atomic_load(&state->stack), value};
        while (!atomic_compare_exchange_weak(&state->stack, &node->next, node)) {
        }
    }
    return 0;
}

static void extend_atomics(struct state *state)
{
    int *expected = NULL, *mine = any(state);
    _Atomic(int *) local = mine;
    if (!atomic_compare_exchange_strong(&state->atomic, &expected, mine))
        REQUIRE(atomic_compare_exchange_strong(&state->atomic, &expected, mine));
    REQUIRE(atomic_exchange(&state->atomic, state->numbers) == mine);
    /* gcc adds bytes, and clang items. */
    REQUIRE(atomic_fetch_add(&state->atomic, 4) == state->numbers);
    REQUIRE(atomic_fetch_sub(&state->atomic, 4) > state->numbers && state->atomic == state->numbers);
    state->atomic = mine;
    expected = mine;
    REQUIRE(atomic_compare_exchange_strong(&local, &expected, state->cursor) && local == state->cursor);
    REQUIRE(__sync_bool_compare_and_swap(&state->shared, state->shared, mine));
    global = mine;
    REQUIRE(__sync_val_compare_and_swap(&global, mine, state->cursor) == mine && global == state->cursor);

    thrd_t other;
    REQUIRE(thrd_create(&other, push_many, state) == thrd_success);
    push_many(state);
    thrd_join(other, NULL);
}

static void extend_copies(struct state *state)
{
    struct large large = state->large;
    large.pairs[0].first = any(state);
    large.pairs[0].second = any(state);
    put(&state->large, rotated(large));
    state->pair = swapped(large.pairs[0]);
    REQUIRE(memcmp(&state->large.pairs[3], &large.pairs[0], sizeof(struct pair)) == 0);

    struct packed packed = {'p', any(state)};
    memcpy(&state->packed, same(&packed), sizeof packed);

    /* Through the ordinary heap, which moves and sorts them unseen. */
    farlane_pool_pause();
    int **outside = malloc(sizeof *outside), **in_the_way = malloc(1);
    farlane_pool_resume();
    *outside = any(state);
    outside = realloc(outside, 1 << 20);
    for (int index = 1; index < COUNT; index++)
        outside[index] = any(state);
    qsort(outside, COUNT, sizeof *outside, by_value);
    memcpy(state->many, outside, sizeof state->many);
    free(outside);
    free(same(in_the_way));

    for (int count = 0; count < 500; count++) {
        state->grown = realloc(state->grown, ++state->grown_count * sizeof(int *));
        state->grown[state->grown_count - 1] = any(state);
        free(same(malloc(below(100))));
    }
    qsort(state->grown, state->grown_count, sizeof(int *), by_value);
}

static void extend(void *pointer)
{
    struct state *state = pointer;
    global = any(state);
    of_thread = last_of(8, NULL, NULL, NULL, NULL, NULL, NULL, NULL, global);
    state->cursor = of_thread;
    state->indirect = &state->many[below(COUNT)];
    state->as_integer = (uintptr_t)any(state);
    state->tagged = (uintptr_t)any(state) | 3;
    state->both = (uintptr_t)state->cursor ^ (uintptr_t)state->end;
    union word word = {any(state)};
    state->as_pointer = *(union word *)same(&word);
    state->as_number.number = ((union word *)same(&word))->number;
    state->function = state->function == doubled ? negated : doubled;
    state->literal = below(2) ? "heads" : &"not tails"[4];
    free(state->aligned);
    REQUIRE(posix_memalign(&state->aligned, 4096, 10) == 0);
    extend_atomics(state);
    extend_copies(state);
}

static void *create(void)
{
    struct state *state = calloc(1, sizeof *state);
    for (int index = 0; index < COUNT; index++)
        state->numbers[index] = index;
    state->end = state->numbers + COUNT;
    state->sentinel = (void *)-1;
    for (int count = 0; count < 4; count++)
        extend(state);
    return state;
}

static void describe(void *pointer)
{
    struct state *state = pointer;
    int *cursor = state->cursor, *start = same(state->numbers), local = 0;
    REQUIRE(start <= cursor && cursor < state->end && cursor != &local && cursor == &start[*cursor]);
    REQUIRE(cursor - start == *cursor && state->end - start == COUNT && state->end[-1] == COUNT - 1);
    REQUIRE((bool)cursor && (int *)(void *)(char *)cursor == cursor && (int *)(uintptr_t)cursor == cursor);
    REQUIRE((uintptr_t)cursor - (uintptr_t)start == *cursor * sizeof(int));
    REQUIRE((int *)((uintptr_t)start + sizeof(int)) == start + 1 && (int *)(state->both ^ (uintptr_t)cursor) == state->end);
    REQUIRE((struct state *)((char *)state->end - sizeof state->numbers - offsetof(struct state, numbers)) == state);
    REQUIRE(state->as_integer == (uintptr_t)&start[*(int *)state->as_integer]);
    REQUIRE(state->as_pointer.pointer == state->as_number.pointer && state->as_pointer.number == state->as_number.number);
    REQUIRE((uintptr_t)state->aligned % 4096 == 0 && state->sentinel == (void *)-1);
    mix(*(int *)(state->tagged & ~(uintptr_t)3) + *state->as_pointer.pointer + **state->indirect);
    mix(state->function(*cursor));
    mix_text(state->literal);
    show("casts");

    mix(*state->atomic + *state->shared);
    uint64_t sum = 0;
    for (struct node *node = state->stack; node; node = node->next)
        sum += node->value;
    mix(sum);
    show("atomics");

    mix(*state->pair.first + *state->packed.pointer);
    for (int index = 0; index < 4; index++)
        mix(*state->large.pairs[index].first - *state->large.pairs[index].second);
    for (int index = 0; index < COUNT; index++)
        mix(*state->many[index]);
    for (size_t index = 0; index < state->grown_count; index++)
        mix(*state->grown[index]);
    int **found = bsearch(&state->grown[7], state->grown, state->grown_count, sizeof(int *), by_value);
    REQUIRE(found && *found == state->grown[7]);
    show("copies");
}
