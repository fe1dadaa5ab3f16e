// One lock's queue, whose word the caller has. Its rules are those of the server's table.
#pragma once
#include "state.h"

INLINE struct slot *at(const struct lock *lock, u32 position)
{
    u32 place = lock->head + position;
    return entry(&slots, lock->left + (place < lock->size ? place : place - lock->size));
}

INLINE bool admits(const struct lock *lock, u8 mode)
{
    return !lock->writers && (!lock->holders || mode == SHARED_MODE);
}

// A claim's position, or -1.
CHECKED_ONCE int find(const struct lock *lock, u32 seat, u64 transaction)
{
    for (u32 i = 0; lock && i < LONGEST_QUEUE && i < SHARED(lock->length); i++) {
        const struct slot *slot = at(lock, i);
        if (slot && slot->transaction == transaction && slot->seat == seat)
            return i;
    }
    return -1;
}

// Grants the next writer, or the whole run of readers.
CHECKED_ONCE int advance(struct lock *lock)
{
    for (u32 i = 0; lock && i < LONGEST_QUEUE && lock->holders < lock->length; i++) {
        struct slot *slot = at(lock, lock->holders);
        if (!slot || !admits(lock, slot->mode))
            break;
        slot->number = ++lock->count;
        lock->holders++, lock->untold++;
        lock->writers += slot->mode;
    }
    return 0;
}

// Adds a claim at the tail of a queue that has room, and lets it pass the waiters that it outranks.
// Gives its position.
CHECKED_ONCE int join(struct lock *lock, struct slot *claim)
{
    if (!lock || !claim)
        return 0;
    claim->rank = ++lock->arrivals + OVERTAKES * (HIGH - claim->priority);
    u32 position = lock->length++;
    struct slot *place = at(lock, position);
    for (u32 i = 0; place && i < HIGH * OVERTAKES && position > lock->holders; i++) {
        struct slot *ahead = at(lock, position - 1);
        if (!ahead || ahead->rank <= claim->rank)
            break;
        *place = *ahead;
        place = ahead, position--;
    }
    if (place)
        *place = *claim;
    return position;
}

// Takes a claim out. Those ahead of it close the gap, so it is the head that moves.
CHECKED_ONCE int leave(struct lock *lock, u32 position)
{
    struct slot *gap = lock ? at(lock, position) : 0;
    if (!gap)
        return 0;
    if (position < lock->holders) {
        lock->untold -= position >= lock->holders - lock->untold;
        lock->writers -= gap->mode;
        lock->holders--;
    }
    for (u32 i = 0; i < LONGEST_QUEUE && position > 0; i++) {
        struct slot *ahead = at(lock, --position);
        if (!ahead)
            break;
        *gap = *ahead;
        gap = ahead;
    }
    lock->head = lock->head + 1 < lock->size ? lock->head + 1 : 0;
    lock->length--;
    return 0;
}
