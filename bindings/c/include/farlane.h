/* libfarlane: memory, messages, volumes, locks and pools between processes and hosts.
 *
 * A call returns when it is done. If it fails, farlane_error() says why, and its results are not
 * set. A handle is for one thread at a time, except a domain, a region and a client of locks.
 * Handles may be freed in any order. A timeout is in milliseconds, and a negative one has no end. */

#ifndef FARLANE_H
#define FARLANE_H

/* Generated from bindings/c/src: UPDATE_HEADER=1 cargo test -p farlane-c */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <farlane/pool.h>

// Others may hold the lock in this way too.
#define FARLANE_SHARED 1

// Peers may read the region.
#define FARLANE_READ 2

// Peers may write it.
#define FARLANE_WRITE 4

// Peers may use atomics on it.
#define FARLANE_ATOMIC 8

// The volume is in the node's memory, and ends with the node.
#define FARLANE_IN_MEMORY 1

// How a call went. Later releases may add more.
typedef enum farlane_status {
  // It succeeded.
  FARLANE_OK = 0,
  // It failed in a way that no other status names.
  FARLANE_FAILED = 1,
  // An argument, an address or a setting makes no sense, or is over its limit.
  FARLANE_INVALID = 2,
  // A range passes the end, or is not aligned. Nothing was changed.
  FARLANE_OUT_OF_RANGE = 3,
  // The time ran out.
  FARLANE_TIMED_OUT = 4,
  // Nobody answered at the address. A request that fails so may have taken effect.
  FARLANE_UNREACHABLE = 5,
  // The connection has ended, or the handle was closed.
  FARLANE_CLOSED = 6,
  // The peer, a credential or the rights do not allow it.
  FARLANE_REFUSED = 7,
  // The region was revoked, or its owner has restarted.
  FARLANE_REVOKED = 8,
  // The volume has had a newer token.
  FARLANE_FENCED = 9,
  // The lease ended, and with it every lock of the client.
  FARLANE_LEASE_ENDED = 10,
  // Nothing has that name.
  FARLANE_NOT_FOUND = 11,
  // Something has that name already.
  FARLANE_EXISTS = 12,
  // Another is using it.
  FARLANE_BUSY = 13,
  // A disk, a pool or a quota has no room.
  FARLANE_FULL = 14,
  // A file is damaged, foreign or from a later release.
  FARLANE_DAMAGED = 15,
  // Writes that were not yet durable may be gone.
  FARLANE_WRITES_LOST = 16,
  // The handle belongs to the parent of this process.
  FARLANE_FORKED = 17,
  // The kernel refused.
  FARLANE_SYSTEM_CALL = 18,
} farlane_status;

// For messages, and for operations on any of the peer's regions.
typedef struct farlane_connection farlane_connection;

// A region's key works only on connections of its domain.
typedef struct farlane_domain farlane_domain;

// A lock that is held.
typedef struct farlane_guard farlane_guard;

// A peer's region, ready for operations on the connection that imported it.
typedef struct farlane_import farlane_import;

// Accepts connections.
typedef struct farlane_listener farlane_listener;

// A lease at a node, under which any number of threads take locks. It renews itself.
typedef struct farlane_locks farlane_locks;

// A message that has arrived, in a buffer that is lent for any time.
typedef struct farlane_message farlane_message;

// A region at an address.
typedef struct farlane_publication farlane_publication;

// Memory that peers can reach, by offsets from its first byte.
typedef struct farlane_region farlane_region;

// A disk at a node. Its ranges start and end at multiples of 512, or at its end.
typedef struct farlane_volume farlane_volume;

// A string of the caller's.
typedef const char *farlane_text;

// A range of the caller's bytes, and the range of a region that goes with it.
typedef struct farlane_block {
  // The offset in the caller's bytes.
  size_t local;
  // The offset in the region.
  uint64_t remote;
  // The number of bytes.
  size_t length;
} farlane_block;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The cause and the remedy of this thread's latest failure. The text lasts until the next.
const char *farlane_error(void);

// Listens at an address, such as "far:///service" or "far://127.0.0.1:7000".
enum farlane_status farlane_listen(const struct farlane_domain *domain,
                                   farlane_text address,
                                   struct farlane_listener **listener);

// What peers should connect to.
const char *farlane_listener_address(const struct farlane_listener *listener);

// Waits for the next connection.
enum farlane_status farlane_accept(struct farlane_listener *listener,
                                   int64_t timeout,
                                   struct farlane_connection **connection);

// The connections that it has handed out stay.
void farlane_listener_free(struct farlane_listener *listener);

// Connects to a listener, and waits for one to appear.
enum farlane_status farlane_connect(const struct farlane_domain *domain,
                                    farlane_text address,
                                    int64_t timeout,
                                    struct farlane_connection **connection);

// Connects to a publication, and imports its region.
enum farlane_status farlane_open(const struct farlane_domain *domain,
                                 farlane_text address,
                                 int64_t timeout,
                                 struct farlane_connection **connection,
                                 struct farlane_import **import);

// "shm", "verbs", "ofi" or "tcp".
const char *farlane_connection_lane(const struct farlane_connection *connection);

// Limits each later call, which otherwise waits for as long as the peer lives. An operation that
// times out ends the connection, so that it touches no more memory.
void farlane_connection_set_timeout(struct farlane_connection *connection, int64_t timeout);

// Closes it, and waits for what was sent to go out.
void farlane_connection_free(struct farlane_connection *connection);

// Sends a copy of the bytes as one message.
enum farlane_status farlane_send(struct farlane_connection *connection,
                                 const void *bytes,
                                 size_t length);

// Waits for the next message.
enum farlane_status farlane_receive(struct farlane_connection *connection,
                                    struct farlane_message **message);

// Where its bytes are.
const void *farlane_message_bytes(const struct farlane_message *message);

// How many they are.
size_t farlane_message_length(const struct farlane_message *message);

// Gives its buffer back.
void farlane_message_free(struct farlane_message *message);

// Tells the peer's program a value, after every earlier write has landed.
enum farlane_status farlane_notify(struct farlane_connection *connection, uint64_t value);

// Waits for the next notification.
enum farlane_status farlane_wait(struct farlane_connection *connection, uint64_t *value);

// Waits until every earlier message and notification has arrived.
enum farlane_status farlane_flush(struct farlane_connection *connection);

// Gets one of the peer's regions ready, by its descriptor.
enum farlane_status farlane_connection_import(struct farlane_connection *connection,
                                              farlane_text descriptor,
                                              struct farlane_import **import);

// Where its bytes are in this process, or NULL if they are not mapped.
void *farlane_import_bytes(const struct farlane_import *import);

// How many they are.
uint64_t farlane_import_length(const struct farlane_import *import);

// Unmaps it, if it was mapped.
void farlane_import_free(struct farlane_import *import);

// Fills the bytes from a region.
enum farlane_status farlane_read(struct farlane_connection *connection,
                                 const struct farlane_import *import,
                                 uint64_t offset,
                                 void *bytes,
                                 size_t length);

// Copies the bytes into a region.
enum farlane_status farlane_write(struct farlane_connection *connection,
                                  const struct farlane_import *import,
                                  uint64_t offset,
                                  const void *bytes,
                                  size_t length);

// Fills many blocks of the bytes at once. If one is out of range, none is read.
enum farlane_status farlane_read_blocks(struct farlane_connection *connection,
                                        const struct farlane_import *import,
                                        const struct farlane_block *blocks,
                                        size_t count,
                                        void *bytes,
                                        size_t length);

// Copies many blocks of the bytes at once. If one is out of range, none is written.
enum farlane_status farlane_write_blocks(struct farlane_connection *connection,
                                         const struct farlane_import *import,
                                         const struct farlane_block *blocks,
                                         size_t count,
                                         const void *bytes,
                                         size_t length);

// Adds to an aligned word of a region.
enum farlane_status farlane_fetch_add(struct farlane_connection *connection,
                                      const struct farlane_import *import,
                                      uint64_t offset,
                                      uint64_t addend,
                                      uint64_t *earlier);

// Sets an aligned word of a region, if it is as expected.
enum farlane_status farlane_compare_swap(struct farlane_connection *connection,
                                         const struct farlane_import *import,
                                         uint64_t offset,
                                         uint64_t expected,
                                         uint64_t desired,
                                         uint64_t *earlier);

// Connects to a node, which on this host is "far:///". `lease` is for how many milliseconds the
// locks are kept once the node no longer hears from this process, or 0 for 5,000.
enum farlane_status farlane_locks_connect(farlane_text address,
                                          uint32_t lease,
                                          int64_t timeout,
                                          struct farlane_locks **locks);

// Its locks stay held until they are released.
void farlane_locks_free(struct farlane_locks *locks);

// Waits for a lock. With a timeout of 0 it takes it only if it is free.
enum farlane_status farlane_acquire(const struct farlane_locks *locks,
                                    farlane_text name,
                                    uint32_t flags,
                                    int64_t timeout,
                                    struct farlane_guard **guard);

// A number above that of every earlier grant of the lock.
uint64_t farlane_guard_token(const struct farlane_guard *guard);

// Whether the lock can still be trusted. Once false, it stays so.
bool farlane_guard_is_held(const struct farlane_guard *guard);

// Releases it and frees the guard, also when it says that the lease had ended.
enum farlane_status farlane_release(struct farlane_guard *guard);

// Makes an empty domain.
enum farlane_status farlane_domain_new(struct farlane_domain **domain);

// What was made in it stays. Like every call that frees, this takes NULL too.
void farlane_domain_free(struct farlane_domain *domain);

// Makes a region of zeros. Peers on this host map it, so this is the fast kind.
enum farlane_status farlane_region_allocate(const struct farlane_domain *domain,
                                            size_t length,
                                            uint32_t rights,
                                            struct farlane_region **region);

// Makes a region of the program's own memory, which must last until the region is freed.
enum farlane_status farlane_region_register(const struct farlane_domain *domain,
                                            void *bytes,
                                            size_t length,
                                            uint32_t rights,
                                            struct farlane_region **region);

// Makes a region of a whole file, which must not be truncated meanwhile. It may be closed.
enum farlane_status farlane_region_map_file(const struct farlane_domain *domain,
                                            int fd,
                                            uint32_t rights,
                                            struct farlane_region **region);

// Where its bytes are.
void *farlane_region_bytes(const struct farlane_region *region);

// How many they are.
size_t farlane_region_length(const struct farlane_region *region);

// The text that a peer gives to farlane_connection_import. It is a secret, and lasts as the region does.
const char *farlane_region_descriptor(const struct farlane_region *region);

// Revokes it. From then on no peer changes memory that this process can see.
void farlane_region_free(struct farlane_region *region);

// Lets peers farlane_open a region at an address, such as "far:///inbox". They are served whatever
// this process is doing.
enum farlane_status farlane_publish(const struct farlane_domain *domain,
                                    farlane_text address,
                                    const struct farlane_region *region,
                                    struct farlane_publication **publication);

// What peers should open, with any port of 0 filled in.
const char *farlane_publication_address(const struct farlane_publication *publication);

// Waits for any peer's next notification.
enum farlane_status farlane_publication_wait(struct farlane_publication *publication,
                                             int64_t timeout,
                                             uint64_t *value);

// Frees its address, and closes its connections.
void farlane_publication_free(struct farlane_publication *publication);

// Makes a volume of zeros at a node, which on this host is "far:///".
enum farlane_status farlane_volume_create(farlane_text address,
                                          farlane_text name,
                                          uint64_t size,
                                          uint32_t flags);

// Deletes one, unless it is open or fenced.
enum farlane_status farlane_volume_remove(farlane_text address, farlane_text name);

// From now on, only whoever has opened it with that lock's highest token can change it.
enum farlane_status farlane_volume_fence(farlane_text address,
                                         farlane_text name,
                                         farlane_text lock);

// Opens one, such as "far:///disk", with the token of its lock or 0.
enum farlane_status farlane_volume_open(farlane_text address,
                                        uint64_t token,
                                        int64_t timeout,
                                        struct farlane_volume **volume);

// Its length in bytes.
uint64_t farlane_volume_size(const struct farlane_volume *volume);

// Fills the bytes from it.
enum farlane_status farlane_volume_read(struct farlane_volume *volume,
                                        uint64_t offset,
                                        void *bytes,
                                        size_t length);

// Copies the bytes into it. They are durable after the next flush.
enum farlane_status farlane_volume_write(struct farlane_volume *volume,
                                         uint64_t offset,
                                         const void *bytes,
                                         size_t length);

// Makes a range read as zeros, and gives its room back.
enum farlane_status farlane_volume_trim(struct farlane_volume *volume,
                                        uint64_t offset,
                                        uint64_t length);

// Makes every earlier write durable.
enum farlane_status farlane_volume_flush(struct farlane_volume *volume);

// Closes it. This is no flush.
void farlane_volume_free(struct farlane_volume *volume);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FARLANE_H */
