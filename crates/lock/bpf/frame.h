// Ethernet, IP and UDP: reading where a datagram came from, and making one to send.
#pragma once
#include "wire.h"

enum { IPV4 = 0x0800, IPV6 = 0x86dd, UDP = 17, HOPS = 64, DONT_FRAGMENT = 0x4000, FRAGMENT = 0x3fff };

struct __attribute__((packed, aligned(2))) ethernet {
    u16 to[3], from[3], type;
};

struct __attribute__((packed, aligned(2))) ipv4 {
    u8 version_and_length, service;
    u16 length, id, fragment;
    u8 hops, protocol;
    u16 sum, from[2], to[2];
};

struct __attribute__((packed, aligned(2))) ipv6 {
    u16 version_and_flow[2], length;
    u8 protocol, hops;
    u16 from[8], to[8];
};

struct __attribute__((packed, aligned(2))) udp {
    u16 from, to, length, sum;
};

struct headers4 {
    struct ethernet ethernet;
    struct ipv4 ip;
    struct udp udp;
};

struct headers6 {
    struct ethernet ethernet;
    struct ipv6 ip;
    struct udp udp;
};

// One end of a datagram. An IPv4 address is followed by zeros.
struct __attribute__((aligned(8))) end {
    u16 address[8], link[3], port;
};

struct route {
    struct end client, server;
    u64 is_ipv6;
};

// A datagram with its headers right before it, so that the two are stored as one.
struct frame {
    union {
        struct {
            u8 unused4[64 - sizeof(struct headers4)];
            struct headers4 v4;
        };
        struct {
            u8 unused6[64 - sizeof(struct headers6)];
            struct headers6 v6;
        };
    };
    struct datagram datagram;
};

#define COPY(to, from) __builtin_memcpy(to, from, sizeof(from) < sizeof(to) ? sizeof(from) : sizeof(to))

#define READ_ENDS(route, headers)                                                          \
    (COPY((route)->client.address, (headers)->ip.from), COPY((route)->server.address, (headers)->ip.to), \
     COPY((route)->client.link, (headers)->ethernet.from), COPY((route)->server.link, (headers)->ethernet.to), \
     (route)->client.port = (headers)->udp.from, (route)->server.port = (headers)->udp.to)

#define WRITE_ENDS(headers, source, target)                                                \
    (COPY((headers)->ip.from, (source)->address), COPY((headers)->ip.to, (target)->address), \
     COPY((headers)->ethernet.from, (source)->link), COPY((headers)->ethernet.to, (target)->link), \
     (headers)->udp.from = (source)->port, (headers)->udp.to = (target)->port)

// With no VLAN tag, option or extension, and whole. Anything else is the server's to deal with.
INLINE bool is_plain4(const struct headers4 *it)
{
    return it->ethernet.type == BIG16(IPV4) && it->ip.version_and_length == 0x45 && it->ip.protocol == UDP &&
           !(it->ip.fragment & BIG16(FRAGMENT));
}

INLINE bool is_plain6(const struct headers6 *it)
{
    return it->ethernet.type == BIG16(IPV6) && it->ip.protocol == UDP;
}

INLINE u32 headers_size(bool is_ipv6)
{
    return is_ipv6 ? sizeof(struct headers6) : sizeof(struct headers4);
}

INLINE u16 fold(u64 sum)
{
    sum = (u32)sum + (sum >> 32);
    sum = (u16)sum + (sum >> 16);
    sum = (u16)sum + (sum >> 16);
    return sum + (sum >> 16);
}

INLINE u64 sum_of(const void *start, u32 size)
{
    u64 sum = 0;
#pragma unroll
    for (u32 i = 0; i < size / 2; i++)
        sum += ((const u16 *)start)[i];
    return sum;
}

// The part of UDP's checksum that comes from the IP header. It is all that a packet has while it has
// crossed only virtual links, where the rest is left to whichever card it may meet.
INLINE u16 partial_sum(const struct route *route, u16 big_length)
{
    const u32 *from = (const u32 *)route->client.address, *to = (const u32 *)route->server.address;
    u64 sum = BIG16(UDP) + big_length;
#pragma unroll
    for (u32 i = 0; i < 4; i++)
        sum += (u64)from[i] + to[i];
    return fold(sum);
}

CHECKED_ONCE u64 payload_sum(const struct datagram *datagram, u32 places)
{
    if (!datagram)
        return 0;
    const u64 *words = (const u64 *)datagram;
    u64 sum = 0, count = size_with(places) / 8;
    for (u64 i = 0; i < sizeof *datagram / 8; i++) {
        sum += (u32)words[i] + (words[i] >> 32);
        PIN(count);
        if (i + 1 == count)
            break;
    }
    return sum;
}

// Tags a frame's datagram, and gives it headers for the way that its direction says.
CHECKED_ONCE int seal(struct frame *frame, u32 places, const struct route *route, const struct secret *secret,
                      int is_unsummed)
{
    if (!frame || !route)
        return 0;
    frame->datagram.header.tag = tag_of(&frame->datagram, places, secret);
    bool is_answer = frame->datagram.header.direction == FROM_SERVER;
    const struct end *from = is_answer ? &route->server : &route->client;
    const struct end *to = is_answer ? &route->client : &route->server;
    u16 length = sizeof(struct udp) + size_with(places);

    if (route->is_ipv6) {
        frame->v6.ethernet.type = BIG16(IPV6);
        frame->v6.ip = (struct ipv6){ { BIG16(0x6000) }, BIG16(length), UDP, HOPS };
        WRITE_ENDS(&frame->v6, from, to);
    } else {
        frame->v4.ethernet.type = BIG16(IPV4);
        frame->v4.ip = (struct ipv4){ 0x45, 0, BIG16(sizeof(struct ipv4) + length), 0, BIG16(DONT_FRAGMENT), HOPS, UDP };
        WRITE_ENDS(&frame->v4, from, to);
        frame->v4.ip.sum = ~fold(sum_of(&frame->v4.ip, sizeof(struct ipv4)));
    }
    // It is in the same place for both versions.
    struct udp *udp = &frame->v4.udp;
    udp->length = BIG16(length);
    udp->sum = partial_sum(route, udp->length);
    if (!is_unsummed)
        udp->sum = (u16)~fold(sum_of(udp, sizeof *udp) + payload_sum(&frame->datagram, places)) ?: 0xffff;
    return 0;
}
