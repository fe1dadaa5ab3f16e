/* One process writes into another's memory. Either may start first.
 *
 *     cc inbox.c $(pkg-config --cflags --libs farlane) -o inbox
 *     ./inbox far:///inbox & ./inbox far:///inbox hello
 */

#include <string.h>

#include "check.h"

enum { SIZE = 4096 };

static void own(const farlane_domain *domain, const char *address) {
    farlane_region *region;
    farlane_publication *inbox;
    uint64_t length;
    check(farlane_region_allocate(domain, SIZE, FARLANE_WRITE, &region));
    check(farlane_publish(domain, address, region, &inbox));
    fprintf(stderr, "%s\n", farlane_publication_address(inbox));

    check(farlane_publication_wait(inbox, -1, &length));
    fwrite(farlane_region_bytes(region), 1, length < SIZE ? length : SIZE, stdout);
    putchar('\n');
    farlane_publication_free(inbox);
    farlane_region_free(region);
}

static void deliver(const farlane_domain *domain, const char *address, const char *text) {
    farlane_connection *connection;
    farlane_import *inbox;
    check(farlane_open(domain, address, 5000, &connection, &inbox));
    check(farlane_write(connection, inbox, 0, text, strlen(text)));
    check(farlane_notify(connection, strlen(text)));
    printf("sent over %s\n", farlane_connection_lane(connection));
    farlane_import_free(inbox);
    farlane_connection_free(connection);
}

int main(int argc, char **argv) {
    if (argc < 2) return fputs("usage: inbox ADDRESS [TEXT]\n", stderr), 2;
    farlane_domain *domain;
    check(farlane_domain_new(&domain));
    if (argc == 2)
        own(domain, argv[1]);
    else
        deliver(domain, argv[1], argv[2]);
    farlane_domain_free(domain);
}
