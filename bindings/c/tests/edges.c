/* The calls that no example makes, and mistakes. It needs a node, and takes a lane's name. */

#include <assert.h>
#include <err.h>
#include <farlane.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define GIVES(status, call) expect(FARLANE_##status, call, __LINE__)
#define OK(call) GIVES(OK, call)

static void expect(farlane_status wanted, farlane_status got, int line) {
    if (got != wanted) errx(1, "line %d: status %d; latest error: %s", line, got, farlane_error());
}

static farlane_domain *domain;
static const char *lane;

static void share(farlane_region *region, farlane_publication **owner, farlane_connection **peer,
                  farlane_import **import) {
    char address[200];
    OK(farlane_publish(domain, "far://127.0.0.1:0", region, owner));
    snprintf(address, sizeof address, "%s?lane=%s", farlane_publication_address(*owner), lane);
    OK(farlane_open(domain, address, 30000, peer, import));
}

static void regions(void) {
    farlane_region *region;
    farlane_publication *owner;
    farlane_connection *peer;
    farlane_import *import;
    uint64_t word = 0;
    GIVES(INVALID, farlane_region_allocate(domain, 64, 1 << 20, &region));
    OK(farlane_region_allocate(domain, 64, FARLANE_READ | FARLANE_WRITE | FARLANE_ATOMIC, &region));
    share(region, &owner, &peer, &import);
    assert(farlane_import_length(import) == 64 && farlane_region_length(region) == 64);
    assert(!farlane_import_bytes(import) == !!strcmp(lane, "shm"));

    farlane_block blocks[] = {{0, 10, 2}, {2, 8, 2}, {0, 63, 2}};
    const char *bytes = farlane_region_bytes(region);
    GIVES(OUT_OF_RANGE, farlane_write_blocks(peer, import, blocks, 3, "abcd", 4));
    assert(bytes[10] == 0);
    OK(farlane_write_blocks(peer, import, blocks, 2, "abcd", 4));
    assert(strcmp(bytes + 8, "cdab") == 0);
    OK(farlane_compare_swap(peer, import, 0, 0, 7, &word));
    OK(farlane_read(peer, import, 0, &word, sizeof word));
    assert(word == 7);
    OK(farlane_read(peer, import, 0, NULL, 0));
    GIVES(INVALID, farlane_read(peer, import, 0, NULL, 1));
    GIVES(OUT_OF_RANGE, farlane_read(peer, import, UINT64_MAX, &word, sizeof word));
    GIVES(OUT_OF_RANGE, farlane_fetch_add(peer, import, 1, 1, &word));

    GIVES(TIMED_OUT, farlane_publication_wait(owner, 0, &word));
    OK(farlane_notify(peer, 9));
    OK(farlane_flush(peer));
    OK(farlane_publication_wait(owner, 30000, &word));
    assert(word == 9);
    farlane_connection_set_timeout(peer, 10);
    GIVES(TIMED_OUT, farlane_wait(peer, &word));
    farlane_connection_set_timeout(peer, -1);

    /* The publication outlives its region. */
    farlane_region_free(region);
    GIVES(REVOKED, farlane_write(peer, import, 0, "x", 1));
    farlane_connection_free(peer);
    farlane_import_free(import);
    farlane_publication_free(owner);

    FILE *file = tmpfile();
    char text[5] = "";
    assert(write(fileno(file), "file", 4) == 4);
    GIVES(INVALID, farlane_region_map_file(domain, -1, FARLANE_READ, &region));
    OK(farlane_region_map_file(domain, fileno(file), FARLANE_READ, &region));
    fclose(file);
    share(region, &owner, &peer, &import);
    OK(farlane_read(peer, import, 0, text, 4));
    assert(strcmp(text, "file") == 0);
    GIVES(REFUSED, farlane_write(peer, import, 0, "x", 1));
    farlane_publication_free(owner);
    farlane_import_free(import);
    farlane_connection_free(peer);
    farlane_region_free(region);
}

static void volumes(void) {
    farlane_volume *volume;
    char address[] = "far:///disk", sector[512] = "kept";
    GIVES(NOT_FOUND, farlane_volume_open(address, 0, 30000, &volume));
    OK(farlane_volume_create("far:///", "disk", 8192, FARLANE_IN_MEMORY));
    OK(farlane_volume_open(address, 0, 30000, &volume));
    assert(farlane_volume_size(volume) == 8192);
    OK(farlane_volume_write(volume, 512, sector, sizeof sector));
    GIVES(OUT_OF_RANGE, farlane_volume_write(volume, 8192, sector, sizeof sector));
    GIVES(OUT_OF_RANGE, farlane_volume_trim(volume, 512, UINT64_MAX));
    OK(farlane_volume_trim(volume, 0, 4096));
    OK(farlane_volume_read(volume, 512, sector, sizeof sector));
    assert(sector[0] == 0);
    GIVES(BUSY, farlane_volume_remove("far:///", "disk"));
    farlane_volume_free(volume);
    OK(farlane_volume_remove("far:///", "disk"));
}

static void locks(void) {
    farlane_locks *client;
    farlane_guard *first, *second, *third = NULL;
    OK(farlane_locks_connect("far:///", 60000, 30000, &client));
    OK(farlane_acquire(client, "lock", FARLANE_SHARED, -1, &first));
    OK(farlane_acquire(client, "lock", FARLANE_SHARED, -1, &second));
    GIVES(TIMED_OUT, farlane_acquire(client, "lock", 0, 0, &third));
    GIVES(INVALID, farlane_acquire(client, "\xff", 0, 0, &third));
    assert(third == NULL);
    OK(farlane_release(first));
    farlane_locks_free(client);
    assert(farlane_guard_is_held(second));
    OK(farlane_release(second));
}

int main(int argc, char **argv) {
    assert(argc == 2);
    lane = argv[1];
    farlane_connection *connection;
    GIVES(INVALID, farlane_domain_new(NULL));
    OK(farlane_domain_new(&domain));
    GIVES(INVALID, farlane_connect(domain, NULL, 0, &connection));
    GIVES(INVALID, farlane_connect(NULL, "far:///nobody", 0, &connection));
    GIVES(UNREACHABLE, farlane_connect(domain, "far:///nobody", 0, &connection));
    assert(strstr(farlane_error(), "nobody"));
    regions();
    volumes();
    locks();
    farlane_domain_free(domain);
    farlane_domain_free(NULL);
}
