/* Persistent pools: a heap in a file, for C and C++ code that knows nothing of it.
 *
 * Built with `farlane cc` or `farlane c++`, a program makes compiled pools, which open at any
 * address. Built with any other compiler and linked with -lfarlane_pool, it makes pinned ones.
 *
 * A call that fails gives NULL or a farlane_pool_code, and says why on standard error. */

#ifndef FARLANE_POOL_H
#define FARLANE_POOL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct farlane_pool farlane_pool;

/* Flags of farlane_pool_open. With none, the pool must exist, and this becomes its one writer. */
#define FARLANE_POOL_CREATE 1u       /* make it if there is no such file */
#define FARLANE_POOL_READ_ONLY 2u    /* be one of many readers, whose changes stay in its memory */
#define FARLANE_POOL_WAIT 4u         /* wait for another writer to close */
#define FARLANE_POOL_AUDIT 8u        /* audit before each commit, and refuse one that would dangle */
#define FARLANE_POOL_QUIET 16u       /* print no errors; farlane_pool_error has them */
#define FARLANE_POOL_ANY_PROGRAM 32u /* open it even if it points at code that this program lacks */

/* Later releases may add codes. */
enum farlane_pool_code {
    FARLANE_POOL_OK = 0,
    FARLANE_POOL_ESYSTEM = 1,   /* the kernel refused; see errno */
    FARLANE_POOL_EINVALID = 2,  /* an argument makes no sense, or the call is out of place */
    FARLANE_POOL_EFOREIGN = 3,  /* the file is not a pool */
    FARLANE_POOL_ENEWER = 4,    /* a later release wrote it */
    FARLANE_POOL_EDAMAGED = 5,  /* it was cut short or overwritten */
    FARLANE_POOL_EBUSY = 6,     /* it has a writer, or this process has it open */
    FARLANE_POOL_EKIND = 7,     /* it is pinned and the program is compiled, or the like */
    FARLANE_POOL_EADDRESS = 8,  /* a pinned pool's address is taken */
    FARLANE_POOL_ELAYOUT = 9,   /* the root has another layout version */
    FARLANE_POOL_EFULL = 10,    /* the pool or its disk has no room; nothing was lost */
    FARLANE_POOL_EPROGRAM = 11, /* it points at a vtable or a function that this program lacks */
    FARLANE_POOL_EDANGLING = 12, /* the audit found pointers that would dangle */
    FARLANE_POOL_EUNSURE = 13   /* the disk failed in a commit; open the pool again */
};

/* Opens a pool as of its latest commit, whatever happened to its last writer. */
farlane_pool *farlane_pool_open(const char *path, unsigned flags)
#ifdef __FARLANE_COMPILED__
    __asm__("farlane_pool_open_compiled")
#endif
        ;

/* Discards what was not committed. Pointers into the pool end here, though they may be freed. */
void farlane_pool_close(farlane_pool *pool);

/* The place of a named pointer, which is NULL at first. `layout` is the program's own version of
 * what it points at, and must be the one that the root was made with. */
void **farlane_pool_root(farlane_pool *pool, const char *name, uint32_t layout);

/* Forgets a root. Free what it points at first. */
int farlane_pool_remove_root(farlane_pool *pool, const char *name, uint32_t layout);

/* From enter to leave, malloc and new use the pool: in this thread, and in every thread that has
 * not entered one itself. They nest. free and realloc work on a pool's objects at any time. */
int farlane_pool_enter(farlane_pool *pool);
int farlane_pool_leave(farlane_pool *pool);

/* From pause to resume, this thread's malloc and new use the ordinary heap. They nest too. */
void farlane_pool_pause(void);
int farlane_pool_resume(void);

/* Makes all changes since the last commit durable at once. No thread may write to the pool
 * meanwhile. */
int farlane_pool_commit(farlane_pool *pool);

/* Discards them. No thread may use the pool meanwhile; ask for roots again afterwards. */
int farlane_pool_rollback(farlane_pool *pool);

/* Takes a reader to the latest commit, on the same terms. */
int farlane_pool_refresh(farlane_pool *pool);

/* Reports the pointers in the pool that would dangle in the next run. It changes nothing. */
int farlane_pool_audit(farlane_pool *pool);

/* Lets the pool grow to so many bytes at most, until it is closed. */
int farlane_pool_limit(farlane_pool *pool, uint64_t bytes);

/* This thread's latest failure, also one of malloc's. The text lasts until the next. */
int farlane_pool_error_code(void);
const char *farlane_pool_error(void);

#ifdef __cplusplus
}
#endif

#endif
