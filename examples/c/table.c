/* A server sends the key of its own table in a message. A client gathers rows from it in one
 * transfer and counts itself with an atomic, while the server's program does nothing.
 *
 *     ./table serve far:///table & ./table gather far:///table
 */

#include <inttypes.h>
#include <string.h>

#include "check.h"

enum { ROWS = 1000, WANTED = 4 };

static struct table {
    uint64_t visits;
    uint64_t squares[ROWS];
} table;

static void serve(const farlane_domain *domain, const char *address) {
    farlane_region *region;
    farlane_listener *listener;
    farlane_connection *client;
    uint64_t done;
    for (uint64_t row = 0; row < ROWS; row++) table.squares[row] = row * row;
    check(farlane_region_register(domain, &table, sizeof table, FARLANE_READ | FARLANE_ATOMIC, &region));
    check(farlane_listen(domain, address, &listener));
    fprintf(stderr, "%s\n", farlane_listener_address(listener));

    check(farlane_accept(listener, -1, &client));
    const char *descriptor = farlane_region_descriptor(region);
    check(farlane_send(client, descriptor, strlen(descriptor)));
    check(farlane_wait(client, &done));

    farlane_region_free(region);
    printf("%" PRIu64 " visit\n", table.visits);
    farlane_connection_free(client);
    farlane_listener_free(listener);
}

static void gather(const farlane_domain *domain, const char *address) {
    farlane_connection *server;
    farlane_message *message;
    farlane_import *theirs;
    check(farlane_connect(domain, address, 5000, &server));
    check(farlane_receive(server, &message));
    char *descriptor = strndup(farlane_message_bytes(message), farlane_message_length(message));
    check(farlane_connection_import(server, descriptor, &theirs));
    farlane_message_free(message);
    free(descriptor);

    size_t rows[WANTED] = {999, 3, 500, 12};
    uint64_t squares[WANTED], earlier;
    farlane_block blocks[WANTED];
    for (size_t i = 0; i < WANTED; i++)
        blocks[i] = (farlane_block){
            .local = i * sizeof *squares,
            .remote = offsetof(struct table, squares) + rows[i] * sizeof *squares,
            .length = sizeof *squares,
        };
    check(farlane_read_blocks(server, theirs, blocks, WANTED, squares, sizeof squares));
    for (size_t i = 0; i < WANTED; i++) printf("%zu %" PRIu64 "\n", rows[i], squares[i]);

    check(farlane_fetch_add(server, theirs, offsetof(struct table, visits), 1, &earlier));
    check(farlane_notify(server, 0));
    farlane_import_free(theirs);
    farlane_connection_free(server);
}

int main(int argc, char **argv) {
    if (argc != 3) return fputs("usage: table serve|gather ADDRESS\n", stderr), 2;
    farlane_domain *domain;
    check(farlane_domain_new(&domain));
    (strcmp(argv[1], "serve") == 0 ? serve : gather)(domain, argv[2]);
    farlane_domain_free(domain);
}
