// The lock switch's data plane. docs/switch.md says how it works with its controller.
//
// The XDP program makes every decision, and sends the reply when that is all there is to send. It can
// make only one packet of one, so it leaves the datagram half served when there are waiters to tell or
// operations for the server. The tc program behind it then sends each its own.
#include "serve.h"

// Set by the loader. The cookie stands in the tag of a half-served datagram, so that none can be forged.
const volatile u64 cookie = 1;
const volatile u32 is_generic = false;

// More than a stack holds. Each program has one for each processor.
struct desk {
    u64 is_taken;
    struct visit visit;
    struct frame frame;
    // The sender's, and those of a waiter that is being told.
    struct route route, their_route;
    struct secret secret, their_secret;
    // Whether the packet's checksum is left to a card; and if it seems so, the sum of all but its payload.
    u32 is_unsummed, headers_sum;
    u32 grants, told;
    struct slot granted[LONGEST_QUEUE];
};

enum { XDP_DESK, TC_DESK };
MAP(desks, PER_CPU_ARRAY, 0, u32, struct desk);

// It can be taken only where the kernel preempts such programs.
INLINE struct desk *take_desk(u32 which)
{
    struct desk *desk = entry(&desks, which);
    return desk && !__sync_lock_test_and_set(&desk->is_taken, true) ? desk : 0;
}

// Only this processor has it, so the compiler is all that could reorder this.
INLINE void leave_desk(struct desk *desk)
{
    asm volatile("" ::: "memory");
    SHARED(desk->is_taken) = false;
}

// How many places a datagram has, or 0 if it is none of the protocol's.
INLINE u32 places_in(const struct udp *udp)
{
    u32 size = BIG16(udp->length) - sizeof *udp - sizeof(struct header);
    return size % sizeof(struct op) || size > PLACES * sizeof(struct op) ? 0 : size / sizeof(struct op);
}

// Calls `store(context, 0, bytes, size, ...)` on a sealed frame.
#define STORE_FRAME(store, context, frame, is_ipv6, size, ...)                                     \
    ((is_ipv6) ? store(context, 0, &(frame)->v6, sizeof(struct headers6) + (size), ##__VA_ARGS__) \
               : store(context, 0, &(frame)->v4, sizeof(struct headers4) + (size), ##__VA_ARGS__))

// The size of a datagram, in a way that the verifier can follow.
INLINE u64 bounded_size(u64 places)
{
    PIN(places);
    places = places <= PLACES ? places : PLACES;
    PIN(places);
    return sizeof(struct header) + places * sizeof(struct op);
}

INLINE int reply(struct xdp_md *xdp, struct desk *desk)
{
    const struct visit *visit = &desk->visit;
    struct frame *frame = &desk->frame;
    frame->datagram.header = visit->datagram.header;
    frame->datagram.header.direction = FROM_SERVER;
    // A driver sends it as it is, and a socket buffer remembers what is still to be summed.
    seal(frame, visit->answers, &desk->route, &desk->secret, is_generic && desk->is_unsummed);
    u64 size = bounded_size(visit->answers);
    int excess = size_with(visit->places) - size;
    bool has_failed = (excess && xdp_adjust_tail(xdp, -excess)) ||
                      STORE_FRAME(xdp_store_bytes, xdp, frame, desk->route.is_ipv6, size);
    return has_failed ? XDP_DROP : XDP_TX;
}

INLINE int leave_half_served(struct xdp_md *xdp, struct desk *desk)
{
    struct visit *visit = &desk->visit;
    struct header *header = &visit->datagram.header;
    header->tag = cookie;
    header->direction = desk->is_unsummed ? HALF_SERVED_UNSUMMED : HALF_SERVED;
    header->left = visit->left, header->answers = visit->answers;
    u32 start = headers_size(desk->route.is_ipv6);
    u64 left = bounded_size(visit->left), answers = bounded_size(visit->answers) - sizeof *header;
    PIN(answers);
    bool has_failed = answers < sizeof(struct op) || xdp_store_bytes(xdp, start, header, left) ||
                      xdp_store_bytes(xdp, start + left, desk->frame.datagram.ops, answers);
    return has_failed ? XDP_DROP : XDP_PASS;
}

// For a packet that names this seat. The desk has its route and its length.
CHECKED_ONCE int serve_datagram(struct xdp_md *xdp, struct desk *desk, struct seat *seat)
{
    if (!desk || !seat)
        return XDP_PASS;
    struct visit *visit = &desk->visit;
    const struct header *header = &visit->datagram.header;
    desk->secret = seat->secret;
    if (xdp_load_bytes(xdp, headers_size(desk->route.is_ipv6), &visit->datagram, bounded_size(visit->places)) ||
        header->tag != tag_of(&visit->datagram, visit->places, &desk->secret))
        return XDP_PASS;
    // One whole checksum in 65,535 looks like a partial one.
    if (desk->is_unsummed && fold(desk->headers_sum + payload_sum(&visit->datagram, visit->places)) == 0xffff)
        desk->is_unsummed = false;
    u64 word = take(&seat->word);
    if (word != IDLE)
        return word == BUSY ? XDP_DROP : XDP_PASS;
    bool is_theirs = seat->session == header->session && seat->secret.low == desk->secret.low;
    if (!is_theirs || header->sequence <= seat->sequence) {
        give(&seat->word, IDLE);
        return is_theirs ? XDP_DROP : XDP_PASS;
    }
    seat->sequence = header->sequence, seat->route = desk->route;
    visit->next = visit->left = visit->answers = visit->has_untold = 0;
    for (u32 i = 0; i < PLACES && serve_next(visit, seat, &desk->frame.datagram); i++)
        if (visit->next == visit->places)
            break;
    bool is_half_served = visit->answers && (visit->left || visit->has_untold);
    seat->halved += is_half_served;
    give(&seat->word, IDLE);
    return is_half_served ? leave_half_served(xdp, desk) : visit->answers ? reply(xdp, desk) : XDP_PASS;
}

__attribute__((section("xdp"))) int farlane_switch(struct xdp_md *xdp)
{
    const void *start = (void *)(long)xdp->data, *end = (void *)(long)xdp->data_end;
    const struct headers4 *v4 = start;
    const struct headers6 *v6 = start;
    if (start + sizeof *v6 + sizeof(struct header) > end)
        return XDP_PASS;
    struct route route = { .is_ipv6 = is_plain6(v6) };
    struct udp udp;
    const u8 *header;
    if (route.is_ipv6)
        READ_ENDS(&route, v6), udp = v6->udp, header = (const u8 *)(v6 + 1);
    else if (is_plain4(v4))
        READ_ENDS(&route, v4), udp = v4->udp, header = (const u8 *)(v4 + 1);
    else
        return XDP_PASS;

    // A session's number is all that tells its datagrams from other traffic, until the tag does.
    const struct __attribute__((packed, aligned(2))) { u16 tag[4]; u8 version, direction, zero[2]; u32 session; } *peek = (const void *)header;
    u32 places = places_in(&udp), session = peek->session;
    if (!places || peek->version != VERSION || peek->direction != FROM_CLIENT)
        return XDP_PASS;
    const u32 *found = map_lookup(&seat_index, &session);
    u32 index = found ? *found : -1;
    struct seat *seat = entry(&seats, index);
    struct desk *desk = seat ? take_desk(XDP_DESK) : 0;
    if (!desk)
        return XDP_PASS;
    desk->route = route, desk->visit.seat = index, desk->visit.places = places;
    desk->is_unsummed = udp.sum == partial_sum(&route, udp.length);
    desk->headers_sum = udp.sum + sum_of(&udp, sizeof udp);
    int verdict = serve_datagram(xdp, desk, seat);
    leave_desk(desk);
    return verdict;
}

// Makes the packet the frame on the desk. True if it could.
CHECKED_ONCE int rewrite(struct __sk_buff *skb, struct desk *desk, u32 places, const struct route *route,
                         const struct secret *secret)
{
    if (!desk || !route)
        return false;
    seal(&desk->frame, places, route, secret, desk->is_unsummed);
    u16 protocol = route->is_ipv6 ? BIG16(IPV6) : BIG16(IPV4);
    u64 size = bounded_size(places);
    return !((skb->protocol != protocol && skb_change_proto(skb, protocol, 0)) ||
             skb_change_tail(skb, headers_size(route->is_ipv6) + size, 0) ||
             STORE_FRAME(skb_store_bytes, skb, &desk->frame, route->is_ipv6, size, 0));
}

// Copies what it takes to answer a seat, unless that has gone to another session.
INLINE bool address(u32 index, u32 session, struct route *route, struct secret *secret, struct header *header)
{
    struct seat *seat = entry(&seats, index);
    if (!seat || take(&seat->word) != IDLE)
        return false;
    bool is_theirs = seat->session == session;
    *route = seat->route, *secret = seat->secret, seat->finished = seat->halved;
    *header = (struct header){ 0, VERSION, FROM_SERVER, 0, 0, session, seat->sequence };
    give(&seat->word, IDLE);
    return is_theirs;
}

// Sends the next of the grants on the desk, with those right behind it for the same client.
CHECKED_ONCE int tell_next(struct __sk_buff *skb, struct desk *desk)
{
    if (!desk || desk->told >= desk->grants)
        return false;
    const struct slot *first = &desk->granted[desk->told % LONGEST_QUEUE];
    struct datagram *datagram = &desk->frame.datagram;
    u32 places = 0;
    for (; places < PLACES && desk->told < desk->grants; places++, desk->told++) {
        const struct slot *slot = &desk->granted[desk->told % LONGEST_QUEUE];
        if (slot->seat != first->seat)
            break;
        datagram->ops[places] = (struct op){ GRANTED, .transaction = slot->transaction, .value = slot->number };
    }
    if (address(first->seat, first->session, &desk->their_route, &desk->their_secret, &datagram->header) &&
        rewrite(skb, desk, places, &desk->their_route, &desk->their_secret))
        clone_redirect(skb, skb->ifindex, 0);
    return true;
}

// Tells a lock's new holders. One that is missed asks again, as after any loss.
CHECKED_ONCE int tell_holders(struct __sk_buff *skb, struct desk *desk, u32 index)
{
    struct lock *lock = entry(&locks, index);
    if (!desk || !lock || take(&lock->word) != IDLE)
        return 0;
    desk->grants = lock->untold, desk->told = 0;
    for (u32 i = 0; i < LONGEST_QUEUE && i < SHARED(desk->grants); i++) {
        const struct slot *slot = at(lock, lock->holders - lock->untold + i);
        if (slot)
            desk->granted[i] = *slot;
    }
    lock->untold = 0;
    give(&lock->word, IDLE);
    for (u32 i = 0; i < LONGEST_QUEUE && tell_next(skb, desk); i++) {
    }
    return 0;
}

// Tells the waiters, answers the sender, and lets what is left go on to the server.
CHECKED_ONCE int finish_datagram(struct __sk_buff *skb, struct desk *desk, u32 start)
{
    if (!desk)
        return TC_DROP;
    struct datagram *half = &desk->visit.datagram, *out = &desk->frame.datagram;
    if (skb_load_bytes(skb, start, &half->header, sizeof half->header))
        return TC_DROP;
    u32 left = half->header.left, answers = half->header.answers, session = half->header.session;
    const u32 *seat = map_lookup(&seat_index, &session);
    if (!seat || skb_load_bytes(skb, start, half, bounded_size(left + answers)) ||
        !address(*seat, session, &desk->route, &desk->secret, &out->header))
        return TC_DROP;
    struct header reply = out->header;
    desk->is_unsummed = half->header.direction == HALF_SERVED_UNSUMMED;

    for (u32 i = 0; i < PLACES; i++) {
        struct op *op = &half->ops[i];
        if (i - SHARED(half->header.left) < answers && op->lock)
            tell_holders(skb, desk, op->lock - 1), op->lock = 0;
    }
    out->header = reply;
    for (u64 i = 0; i < PLACES && i < SHARED(half->header.answers); i++) {
        const struct op *from = place_in(half, SHARED(half->header.left) + i);
        if (from)
            out->ops[i] = *from;
    }
    if (rewrite(skb, desk, answers, &desk->route, &desk->secret))
        clone_redirect(skb, skb->ifindex, 0);

    out->header.direction = FROM_CLIENT, out->header.sequence = half->header.sequence;
    for (u32 i = 0; i < PLACES && i < SHARED(half->header.left); i++)
        out->ops[i] = half->ops[i];
    return left && rewrite(skb, desk, left, &desk->route, &desk->secret) ? TC_NEXT : TC_DROP;
}

__attribute__((section("classifier"))) int farlane_notify(struct __sk_buff *skb)
{
    u32 start = headers_size(skb->protocol == BIG16(IPV6));
    u64 tag;
    if (skb_load_bytes(skb, start, &tag, sizeof tag) || tag != cookie)
        return TC_NEXT;
    struct desk *desk = take_desk(TC_DESK);
    if (!desk)
        return TC_DROP;
    int verdict = finish_datagram(skb, desk, start);
    leave_desk(desk);
    return verdict;
}

char terms[] __attribute__((section("license"))) = "Dual MIT/GPL";
