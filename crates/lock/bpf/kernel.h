// What the programs use of the kernel's interface, so that building them takes nothing but clang.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef _Bool bool;
enum { false, true };

#define INLINE static inline __attribute__((always_inline))

// The verifier checks such a function once, on its own, which keeps nested loops within its budget.
// In return the function may assume nothing of its arguments, and must check its pointers.
#define CHECKED_ONCE __attribute__((noinline))

// For what another processor may write meanwhile.
#define SHARED(place) (*(volatile typeof(place) *)&(place))

// Keeps the compiler from moving a bounds check to another copy of the value than the one it uses.
#define PIN(value) asm volatile("" : "+r"(value))

#define BIG16(value) __builtin_bswap16(value)

enum { HASH = 1, ARRAY = 2, PER_CPU_ARRAY = 6 };
enum { MAPPED = 1 << 10 };

// The loader says how many entries each has.
#define MAP(name, kind, flags, Key, Value) \
    struct {                               \
        int (*type)[kind];                 \
        int (*map_flags)[flags];           \
        int (*max_entries)[2];             \
        Key *key;                          \
        Value *value;                      \
    } name __attribute__((section(".maps")))

enum { XDP_DROP = 1, XDP_PASS, XDP_TX };
enum { TC_NEXT = -1, TC_DROP = 2 };

struct xdp_md {
    u32 data, data_end;
};

struct __sk_buff {
    u32 len, pkt_type, mark, queue_mapping, protocol, vlan_present, vlan_tci, vlan_proto, priority;
    u32 ingress_ifindex, ifindex;
};

static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static u64 (*const ktime_get_ns)(void) = (void *)5;
static long (*const skb_store_bytes)(void *skb, u32 at, const void *from, u32 len, u64 flags) = (void *)9;
static long (*const clone_redirect)(void *skb, u32 ifindex, u64 flags) = (void *)13;
static long (*const skb_load_bytes)(void *skb, u32 at, void *to, u32 len) = (void *)26;
static long (*const skb_change_proto)(void *skb, u16 protocol, u64 flags) = (void *)31;
static long (*const skb_change_tail)(void *skb, u32 len, u64 flags) = (void *)38;
static long (*const xdp_adjust_tail)(void *xdp, int delta) = (void *)65;
static long (*const xdp_load_bytes)(void *xdp, u32 at, void *to, u32 len) = (void *)189;
static long (*const xdp_store_bytes)(void *xdp, u32 at, const void *from, u32 len) = (void *)190;

INLINE void *entry(void *array, u32 index)
{
    return map_lookup(array, &index);
}
