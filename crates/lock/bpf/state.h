// What the switch knows. The controller maps the arrays, and src/switch/layout.rs mirrors them.
//
// A lock and a seat each start with a word that whoever changes them takes first. It is no
// bpf_spin_lock, since the controller must take it too, and a map that has one cannot be mapped.
#pragma once
#include "frame.h"

enum { VACANT, IDLE, BUSY, CLOSED };
enum { LONGEST_QUEUE = 256, NAME_WORDS = 8, CLASSES = 256, SPINS = 4096 };

// A hold or a wait.
struct slot {
    u64 transaction;
    // Its token once it is held. Until then its stamp.
    u64 number;
    u64 rank;
    u32 session;
    u16 seat;
    u8 mode, priority;
};

struct key {
    u64 lock;
    u32 server, name_len;
};

struct lock {
    u64 word;
    // For the controller: how often it has been asked for, and the longest that its queue has been.
    u64 requests, peak;
    // Its queue is a ring of `size` slots from `left` on, whose tail is `length` after its head. The
    // holders come first, the last `untold` of whom have yet to hear of it. The waiters follow by rank.
    u64 length;
    u32 left, size, head, holders, writers, untold;
    // The last token or stamp, and the highest that the server allows.
    u64 count, last;
    u64 arrivals;
    struct key key;
    u64 name[NAME_WORDS];
    // Two bits for each class of permits: 0 nothing, 1 shared, 2 either mode.
    u8 access[CLASSES / 4];
    u64 unused[4];
};

// Holds and waits: in the switch, at the server as it last said, and the most of both together.
struct meter {
    u64 here, there, limit;
};

// A client, for as long as one secret lasts.
struct seat {
    u64 word;
    struct secret secret;
    u32 session, server, account, class;
    // The highest sequence number that has come, and that of the last release.
    u64 sequence, released;
    // The highest that the server had taken, by whatever way, when it last lent a lock.
    u64 floor;
    struct meter claims;
    u64 spent, answered, passed;
    // The datagrams that the XDP program has left half served, and the count when the tc program last ran.
    u64 halved, finished;
    struct route route;
    u64 unused;
};

// A tenant. Class 0 is of those that are none, who have no account.
struct account {
    struct meter claims;
    // What a request costs, in nanoseconds, and when those so far will have been paid for.
    u64 interval, paid_at;
    u64 unused[3];
};

MAP(slots, ARRAY, MAPPED, u32, struct slot);
MAP(locks, ARRAY, MAPPED, u32, struct lock);
MAP(seats, ARRAY, MAPPED, u32, struct seat);
MAP(accounts, ARRAY, MAPPED, u32, struct account);
MAP(lock_index, HASH, 0, struct key, u32);
MAP(seat_index, HASH, 0, u32, u32);

// Gives IDLE if it has taken the word, and otherwise what it found. It never waits for long.
CHECKED_ONCE u64 take(u64 *word)
{
    if (!word)
        return VACANT;
    for (u32 i = 0; i < SPINS; i++) {
        u64 found = SHARED(*word);
        if (found == IDLE)
            found = __sync_val_compare_and_swap(word, IDLE, BUSY);
        if (found != BUSY)
            return found;
    }
    return BUSY;
}

INLINE void give(u64 *word, u64 state)
{
    __sync_lock_test_and_set(word, state);
}
