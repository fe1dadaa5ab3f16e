// Carrying out one operation of a datagram, or leaving it for the server.
#pragma once
#include "queue.h"

// How far a tenant may get ahead of its rate, in nanoseconds.
enum { BURST = 10 * 1000 * 1000 };

enum { ANSWERED, LEFT, OVERFLOWED };

// A datagram that is being served. Its sender's word is taken.
struct visit {
    struct datagram datagram;
    // Room to look for a name after the last operation.
    struct op beyond[2];
    u32 seat, places;
    // The next place to read, and to keep for the server. What is kept moves to the front.
    u32 next, left;
    u32 answers;
    u32 has_untold;
};

INLINE int answer_with(struct op *answer, u8 action, u64 value)
{
    answer->action = action, answer->value = value;
    return ANSWERED;
}

INLINE int refuse(struct op *answer, u8 reason, u64 limit)
{
    answer->reason = reason;
    return answer_with(answer, REFUSED, limit);
}

INLINE int tell_state(const struct lock *lock, u32 position, struct op *answer)
{
    const struct slot *slot = at(lock, position);
    return slot ? answer_with(answer, position < lock->holders ? GRANTED : QUEUED, slot->number) : LEFT;
}

INLINE bool is_full(struct meter *meter)
{
    return SHARED(meter->here) >= SHARED(meter->limit);
}

// The server's count is not fresh, so it is the server that must decide.
INLINE bool may_be_full(struct meter *meter)
{
    return SHARED(meter->here) + SHARED(meter->there) >= SHARED(meter->limit);
}

INLINE struct account *account_of(const struct seat *seat)
{
    return seat->class ? entry(&accounts, seat->account) : 0;
}

INLINE void count_claims(struct seat *seat, struct account *account, long change)
{
    __sync_fetch_and_add(&seat->claims.here, change);
    if (account)
        __sync_fetch_and_add(&account->claims.here, change);
}

// Counts one request against a tenant's rate, unless that is used up.
INLINE bool spend(struct account *account)
{
    u64 interval = account ? SHARED(account->interval) : 0;
    if (!interval)
        return true;
    u64 now = ktime_get_ns(), paid_at = SHARED(account->paid_at);
    if (paid_at > now + BURST)
        return false;
    if (paid_at < now)
        __sync_val_compare_and_swap(&account->paid_at, paid_at, now);
    __sync_fetch_and_add(&account->paid_at, interval);
    return true;
}

CHECKED_ONCE int acquire(struct lock *lock, struct seat *seat, u32 seat_index, const struct op *op, struct op *answer)
{
    if (!lock || !seat || !op || !answer)
        return LEFT;
    int position = find(lock, seat_index, op->transaction);
    if (position >= 0)
        return tell_state(lock, position, answer);
    // Its release may have gone round the switch.
    if (seat->sequence <= SHARED(seat->floor))
        return answer_with(answer, AGAIN, 0);
    u32 class = seat->class % CLASSES;
    if (class && (lock->access[class / 4] >> class % 4 * 2 & 3) <= op->mode)
        return LEFT;
    struct account *account = account_of(seat);
    if (is_full(&seat->claims))
        return refuse(answer, CLIENT_LIMIT, seat->claims.limit);
    if (account && is_full(&account->claims))
        return refuse(answer, TENANT_LIMIT, account->claims.limit);
    if (may_be_full(&seat->claims) || (account && may_be_full(&account->claims)) ||
        lock->count + 2 * LONGEST_QUEUE > lock->last)
        return OVERFLOWED;

    lock->requests++, lock->count++;
    if (op->action == TRY && (lock->length > lock->holders || !admits(lock, op->mode)))
        return refuse(answer, IS_BUSY, 0);
    if (lock->length >= lock->peak)
        lock->peak = lock->length + 1;
    if (lock->length >= lock->size)
        return OVERFLOWED;
    if (!spend(account))
        return op->action == TRY ? refuse(answer, IS_BUSY, 0) : answer_with(answer, AGAIN, 1);
    seat->spent++;
    count_claims(seat, account, 1);

    struct slot claim = { op->transaction, lock->count, 0, seat->session, seat_index, op->mode, op->priority };
    u32 untold = lock->untold;
    position = join(lock, &claim);
    advance(lock);
    // Only the newcomer can have been granted, and the answer tells it.
    if (!untold)
        lock->untold = 0;
    return tell_state(lock, position, answer);
}

INLINE int release(struct lock *lock, struct seat *seat, u32 seat_index, const struct op *op, struct op *answer)
{
    seat->released = seat->sequence;
    int position = find(lock, seat_index, op->transaction);
    if (position >= 0) {
        leave(lock, position);
        count_claims(seat, account_of(seat), -1);
        advance(lock);
    }
    return answer_with(answer, RELEASED, 0);
}

// The index may have gone to another lock since it was looked up, and two names may have one hash.
INLINE bool is_named(const struct lock *lock, const struct key *key, const struct op *op)
{
    const u64 *name = (const u64 *)(op + 1);
    u64 difference = (lock->key.lock ^ key->lock) | (lock->key.server ^ key->server) | (lock->key.name_len ^ key->name_len);
#pragma unroll
    for (u32 i = 0; i < NAME_WORDS && i * 8 < key->name_len; i++)
        difference |= lock->name[i] ^ name[i];
    return !difference;
}

INLINE int serve_op(struct visit *visit, struct seat *seat, const struct op *op, struct op *answer)
{
    struct key key = { op->lock, seat->server, op->name_len };
    const u32 *found = map_lookup(&lock_index, &key);
    u32 index = found ? *found : -1;
    struct lock *lock = entry(&locks, index);
    if (!lock)
        return LEFT;
    *answer = (struct op){ .transaction = op->transaction };
    u64 word = take(&lock->word);
    if (word != IDLE)
        return word == BUSY ? answer_with(answer, AGAIN, 0) : LEFT;

    int outcome = !is_named(lock, &key, op) ? LEFT
                  : op->action == RELEASE   ? release(lock, seat, visit->seat, op, answer)
                                            : acquire(lock, seat, visit->seat, op, answer);
    if (outcome == ANSWERED && lock->untold) {
        // The tc program takes this out again.
        answer->lock = index + 1;
        visit->has_untold = true;
    }
    // From now on all its operations go to the server, which takes the queue back before it hears them.
    give(&lock->word, outcome == OVERFLOWED ? CLOSED : IDLE);
    return outcome;
}

// Deals with the next operation, and its name. False once there is none.
CHECKED_ONCE int serve_next(struct visit *visit, struct seat *seat, struct datagram *reply)
{
    if (!visit || !seat || !reply)
        return false;
    u32 next = visit->next;
    const struct op *op = place_in(&visit->datagram, next);
    struct op *answer = place_in(reply, visit->answers);
    if (!op || !answer || next >= visit->places)
        return false;
    u32 places = 1 + (op->name_len + sizeof *op - 1) / sizeof *op;
    if (next + places > visit->places)
        return false;
    visit->next += places;

    bool is_claim = op->action >= ACQUIRE && op->action <= RELEASE;
    if (is_claim && op->mode <= EXCLUSIVE_MODE && op->priority <= HIGH &&
        serve_op(visit, seat, op, answer) == ANSWERED) {
        visit->answers++, seat->answered++;
        return true;
    }
    seat->passed += is_claim;
    for (u32 i = 0; i < 9; i++) {
        struct op *to = place_in(&visit->datagram, visit->left++), *from = place_in(&visit->datagram, next + i);
        if (to && from)
            *to = *from;
        PIN(places);
        if (i + 1 == places)
            break;
    }
    return true;
}
