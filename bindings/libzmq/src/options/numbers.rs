//! The options that are one `int`: the values that each takes, its default, and what it does.

use std::ffi::c_int;
use std::ops::RangeInclusive;
use std::time::Duration;

use farlane_mq::Kind::{self, Dealer, Pub, Rep, Req, Router, Stream, XPub};
use farlane_mq::Options;

use farlane_mq::limits::SEND_BYTES;

use crate::abi::{Errno, Result, millis};
use crate::zmq::*;

pub struct Number {
    option: c_int,
    values: RangeInclusive<c_int>,
    pub default: c_int,
    /// The kinds that have it, if not all do.
    kinds: &'static [Kind],
    pub apply: fn(&mut Options, c_int),
}

/// No option can raise it, so it is more than the sockets' own default.
const RECEIVE_BYTES: usize = 1 << 30;

const SWITCH: RangeInclusive<c_int> = 0..=1;
const ANY: RangeInclusive<c_int> = c_int::MIN..=c_int::MAX;
const FROM_0: RangeInclusive<c_int> = 0..=c_int::MAX;
const FROM_1: RangeInclusive<c_int> = 1..=c_int::MAX;
/// With -1 for never, for ever or the kernel's default.
const OPTIONAL: RangeInclusive<c_int> = -1..=c_int::MAX;

pub const NUMBERS: [Number; 43] = [
    all(SNDHWM, FROM_0, 1000, |it, n| (it.send_mark, it.send_bytes) = mark(n, SEND_BYTES)),
    all(RCVHWM, FROM_0, 1000, |it, n| (it.receive_mark, it.receive_bytes) = mark(n, RECEIVE_BYTES)),
    all(SNDTIMEO, OPTIONAL, -1, |it, n| it.send_timeout = millis(n)),
    all(RCVTIMEO, OPTIONAL, -1, |it, n| it.receive_timeout = millis(n)),
    all(LINGER, OPTIONAL, -1, |it, n| it.linger = millis(n)),
    all(IMMEDIATE, SWITCH, 0, |it, n| it.immediate = n != 0),
    all(CONFLATE, SWITCH, 0, |it, n| it.conflate = n != 0),
    all(INVERT_MATCHING, ANY, 0, |it, n| it.invert = n != 0),
    // Connections
    all(RECONNECT_IVL, OPTIONAL, 100, |it, n| it.reconnect = millis(n)),
    all(RECONNECT_IVL_MAX, FROM_0, 0, |it, n| it.reconnect_max = millis(n).unwrap_or_default()),
    all(CONNECT_TIMEOUT, FROM_0, 0, |it, n| it.connect_timeout = unless_0(n)),
    all(HANDSHAKE_IVL, FROM_0, 30_000, |it, n| it.handshake_timeout = unless_0(n)),
    all(HEARTBEAT_IVL, FROM_0, 0, |it, n| it.heartbeat = unless_0(n)),
    all(HEARTBEAT_TIMEOUT, FROM_0, -1, |it, n| it.heartbeat_timeout = millis(n)),
    all(HEARTBEAT_TTL, -99..=6_553_599, 0, |it, n| {
        it.heartbeat_ttl = millis(n).unwrap_or_default()
    }),
    // The kernel's sockets
    all(SNDBUF, OPTIONAL, -1, |it, n| it.network.send_buffer = n.try_into().ok()),
    all(RCVBUF, OPTIONAL, -1, |it, n| it.network.receive_buffer = n.try_into().ok()),
    all(BACKLOG, FROM_0, 100, |it, n| it.network.backlog = Some(n)),
    all(IPV6, SWITCH, 0, |it, n| it.network.ipv6 = n != 0),
    all(TOS, FROM_0, 0, |it, n| it.network.type_of_service = n as u8),
    all(TCP_MAXRT, FROM_0, 0, |it, n| it.network.retransmit_timeout = unless_0(n)),
    all(TCP_KEEPALIVE, -1..=1, -1, |it, n| it.network.keepalive = (n >= 0).then_some(n == 1)),
    all(TCP_KEEPALIVE_CNT, OPTIONAL, -1, |it, n| it.network.keepalive_count = above_0(n)),
    all(TCP_KEEPALIVE_IDLE, OPTIONAL, -1, |it, n| it.network.keepalive_idle = seconds(n)),
    all(TCP_KEEPALIVE_INTVL, OPTIONAL, -1, |it, n| it.network.keepalive_interval = seconds(n)),
    // The next bind takes it.
    all(USE_FD, OPTIONAL, -1, |_, _| {}),
    // They tune multicast, of which there is none.
    all(RATE, FROM_1, 100, |_, _| {}),
    all(RECOVERY_IVL, FROM_0, 10_000, |_, _| {}),
    all(MULTICAST_HOPS, FROM_1, 1, |_, _| {}),
    all(MULTICAST_MAXTPDU, FROM_1, 1500, |_, _| {}),
    // Drafts that every libzmq has, and bindings read: two more hints, and one that must stay off.
    all(MULTICAST_LOOP, ANY, 1, |_, _| {}),
    all(LOOPBACK_FASTPATH, ANY, 0, |_, _| {}),
    all(ZAP_ENFORCE_DOMAIN, 0..=0, 0, |_, _| {}),
    // Patterns
    only(&[Router], ROUTER_MANDATORY, |it, n| it.mandatory = n != 0),
    only(&[Router, Rep], ROUTER_HANDOVER, |it, n| it.handover = n != 0),
    only(&[Router, Dealer, Req], PROBE_ROUTER, |it, n| it.probe = n != 0),
    only(&[Req], REQ_CORRELATE, |it, n| it.correlate = n != 0),
    only(&[Req], REQ_RELAXED, |it, n| it.relaxed = n != 0),
    Number { values: SWITCH, ..only(&[Stream], STREAM_NOTIFY, |it, n| it.notify = n != 0) },
    only(&[Pub, XPub], XPUB_NODROP, |it, n| it.no_drop = n != 0),
    only(&[Pub, XPub], XPUB_MANUAL, |it, n| it.manual = n != 0),
    only(&[Pub, XPub], XPUB_VERBOSE, |it, n| verbose(it, n != 0, false)),
    only(&[Pub, XPub], XPUB_VERBOSER, |it, n| verbose(it, n != 0, n != 0)),
];

const fn all(
    option: c_int,
    values: RangeInclusive<c_int>,
    default: c_int,
    apply: fn(&mut Options, c_int),
) -> Number {
    Number { option, values, default, kinds: &[], apply }
}

const fn only(kinds: &'static [Kind], option: c_int, apply: fn(&mut Options, c_int)) -> Number {
    Number { option, values: FROM_0, default: 0, kinds, apply }
}

/// A mark, and the limit of bytes that goes with it. A program that asks for no mark gets neither.
fn mark(messages: c_int, bytes: usize) -> (usize, usize) {
    (messages as usize, if messages == 0 { isize::MAX as usize } else { bytes })
}

fn above_0(value: c_int) -> Option<u32> {
    value.try_into().ok().filter(|&value| value > 0)
}

fn unless_0(time: c_int) -> Option<Duration> {
    above_0(time).and_then(millis)
}

fn seconds(time: c_int) -> Option<Duration> {
    above_0(time).map(|time| Duration::from_secs(time.into()))
}

fn verbose(options: &mut Options, subscriptions: bool, cancellations: bool) {
    (options.every_subscription, options.every_cancellation) = (subscriptions, cancellations);
}

/// An option's row, and its index.
pub fn find(option: c_int) -> Result<(usize, &'static Number)> {
    let numbers: &'static [Number] = &NUMBERS;
    numbers.iter().enumerate().find(|(_, it)| it.option == option).ok_or(Errno::INVAL)
}

impl Number {
    pub fn takes(&self, kind: Kind, value: c_int) -> bool {
        self.values.contains(&value) && (self.kinds.is_empty() || self.kinds.contains(&kind))
    }

    /// libzmq lets none of a pattern's own options be read.
    pub fn is_readable(&self) -> bool {
        self.kinds.is_empty()
    }
}
