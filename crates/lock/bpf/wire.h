// Datagrams and their operations, as docs/lock-protocol.md has them.
#pragma once
#include "kernel.h"

enum { VERSION = 1, PLACES = 40 };

enum { ACQUIRE = 1, TRY, RELEASE };
enum { GRANTED = 16, QUEUED, REFUSED, RELEASED, AGAIN = 21 };
enum { IS_BUSY = 1, CLIENT_LIMIT = 3, TENANT_LIMIT };
enum { SHARED_MODE, EXCLUSIVE_MODE };
enum { HIGH = 2, OVERTAKES = 64 };

// The last two never leave the host: they mark what the XDP program leaves to the tc program.
enum { FROM_CLIENT, FROM_SERVER, HALF_SERVED, HALF_SERVED_UNSUMMED };

struct op {
    u8 action, mode, priority, name_len, reason, zero[3];
    u64 transaction, lock, value;
};

struct header {
    u64 tag;
    u8 version, direction;
    // Zero, but in a datagram that is half served: the places left for the server, then the answers.
    u8 left, answers;
    u32 session;
    u64 sequence;
};

struct datagram {
    struct header header;
    struct op ops[PLACES];
};

struct secret {
    u64 low, high;
};

INLINE u32 size_with(u32 places)
{
    return sizeof(struct header) + places * sizeof(struct op);
}

// Null past the last. The verifier sees the very index that was checked go into the pointer.
INLINE struct op *place_in(struct datagram *datagram, u64 index)
{
    PIN(index);
    if (index >= PLACES)
        return 0;
    struct op *place = &datagram->ops[index];
    PIN(place);
    return place;
}

#define ROTATE(word, bits) ((word) << (bits) | (word) >> (64 - (bits)))

INLINE void sip_round(u64 v[4])
{
    v[0] += v[1], v[2] += v[3];
    v[1] = ROTATE(v[1], 13) ^ v[0], v[3] = ROTATE(v[3], 16) ^ v[2];
    v[0] = ROTATE(v[0], 32) + v[3], v[2] += v[1];
    v[1] = ROTATE(v[1], 17) ^ v[2], v[3] = ROTATE(v[3], 21) ^ v[0];
    v[2] = ROTATE(v[2], 32);
}

INLINE void sip_absorb(u64 v[4], u64 word)
{
    v[3] ^= word;
    sip_round(v);
    sip_round(v);
    v[0] ^= word;
}

// The SipHash-2-4 of all that follows a datagram's tag.
CHECKED_ONCE u64 tag_of(const struct datagram *datagram, u32 places, const struct secret *secret)
{
    if (!datagram || !secret)
        return 0;
    u64 v[4] = {
        secret->low ^ 0x736f6d6570736575,
        secret->high ^ 0x646f72616e646f6d,
        secret->low ^ 0x6c7967656e657261,
        secret->high ^ 0x7465646279746573,
    };
    const u64 *words = (const u64 *)datagram;
    u64 count = size_with(places) / 8;
    for (u64 i = 1; i < sizeof *datagram / 8; i++) {
        sip_absorb(v, words[i]);
        PIN(count);
        if (i + 1 == count)
            break;
    }
    sip_absorb(v, (count - 1) * 8 << 56);
    v[2] ^= 0xff;
    sip_round(v), sip_round(v), sip_round(v), sip_round(v);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}
