/* Adds one to a durable count on a volume, under a lock that fences it. Run any number at once.
 *
 *     farlane serve &
 *     ./tally
 */

#include <inttypes.h>

#include "check.h"

int main(void) {
    farlane_locks *locks;
    farlane_guard *guard;
    check(farlane_locks_connect("far:///", 0, 5000, &locks));
    check(farlane_acquire(locks, "tally", 0, -1, &guard));

    farlane_volume *volume;
    uint64_t sector[512 / sizeof(uint64_t)];
    farlane_status made = farlane_volume_create("far:///", "tally", sizeof sector, 0);
    if (made != FARLANE_EXISTS) check(made);
    check(farlane_volume_fence("far:///", "tally", "tally"));

    /* If this process stalls and loses the lock, the node refuses its write. */
    check(farlane_volume_open("far:///tally", farlane_guard_token(guard), 5000, &volume));
    check(farlane_volume_read(volume, 0, sector, sizeof sector));
    sector[0]++;
    check(farlane_volume_write(volume, 0, sector, sizeof sector));
    check(farlane_volume_flush(volume));
    printf("%" PRIu64 "\n", sector[0]);

    farlane_volume_free(volume);
    check(farlane_release(guard));
    farlane_locks_free(locks);
}
