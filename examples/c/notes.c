/* A linked list of plain malloc's memory, which lasts from run to run.
 *
 *     ./notes first && ./notes second
 */

#include <farlane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct note {
    struct note *next;
    char *text;
};

int main(int argc, char **argv) {
    farlane_pool *pool = farlane_pool_open("notes.pool", FARLANE_POOL_CREATE);
    void **newest = pool ? farlane_pool_root(pool, "notes", /* layout version */ 1) : NULL;
    if (!newest) return 1;

    farlane_pool_enter(pool);
    for (int i = 1; i < argc; i++) {
        struct note *note = malloc(sizeof *note);
        if (!note || !(note->text = strdup(argv[i]))) return 1;
        note->next = *newest;
        *newest = note;
    }
    farlane_pool_leave(pool);
    if (farlane_pool_commit(pool) != FARLANE_POOL_OK) return 1;

    for (struct note *note = *newest; note; note = note->next) puts(note->text);
    farlane_pool_close(pool);
}
