/* uthash's tables, lists and arrays. */

#include <utarray.h>
#include <uthash.h>
#include <utlist.h>

#include "judge.h"

struct user {
    char *name;
    unsigned id;
    struct user *self, *prev, *next;
    UT_hash_handle hh, by_id;
};

struct state {
    struct user *by_name, *by_id, *list;
    UT_array *log;
};

static void copy_text(void *to, const void *from) { *(char **)to = strdup(*(char *const *)from); }
static void free_text(void *text) { free(*(char **)text); }
static int by_text(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }
static int by_name(struct user *a, struct user *b) { return strcmp(a->name, b->name); }

static void *create(void)
{
    UT_icd texts = {sizeof(char *), NULL, copy_text, free_text};
    struct state *state = calloc(1, sizeof *state);
    utarray_new(state->log, &texts);
    return state;
}

static void extend(void *pointer)
{
    struct state *state = pointer;
    for (int step = 0; step < 20000; step++) {
        char text[32], *name = text;
        unsigned id = below(30000);
        struct user *user;
        snprintf(text, sizeof text, "user %u", id);
        HASH_FIND_STR(state->by_name, name, user);
        if (user) {
            HASH_DEL(state->by_name, user);
            HASH_DELETE(by_id, state->by_id, user);
            DL_DELETE(state->list, user);
            utarray_push_back(state->log, &name);
            free(user->name);
            free(user);
        } else {
            user = malloc(sizeof *user);
            *user = (struct user){.name = strdup(name), .id = id, .self = user};
            HASH_ADD_KEYPTR(hh, state->by_name, user->name, strlen(name), user);
            HASH_ADD(by_id, state->by_id, id, sizeof id, user);
            DL_PREPEND(state->list, user);
        }
    }
    HASH_SORT(state->by_name, by_name);
    utarray_sort(state->log, by_text);
}

static void describe(void *pointer)
{
    struct state *state = pointer;
    struct user *user, *next, *found;
    HASH_ITER(hh, state->by_name, user, next) {
        HASH_FIND(by_id, state->by_id, &user->id, sizeof user->id, found);
        REQUIRE(found == user && user->self == user);
        mix_text(user->name);
    }
    show("uthash");
    DL_FOREACH(state->list, user) mix(user->prev->id);
    show("utlist");
    for (char **text = NULL; (text = utarray_next(state->log, text));)
        mix_text(*text);
    show("utarray");
}
