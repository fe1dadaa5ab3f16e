//! Every bound that sockets enforce, with its reason.

use std::time::Duration;

/// The bytes in all the parts of one message.
pub const MAX_MESSAGE: usize = 4 << 30;

/// The parts of one message. Empty ones cost two bytes each while the rest is awaited.
pub const MAX_PARTS: usize = 1 << 20;

/// The longest routing identity, name, password or ZAP domain, as ZMTP has it.
pub const MAX_IDENTITY: usize = 255;

/// The longest command of a handshake, which has the peer's metadata.
pub const MAX_HANDSHAKE: usize = 64 << 10;

/// The properties of a handshake, which bounds what is kept of one.
pub(crate) const MAX_PROPERTIES: usize = 256;

/// The longest topic.
pub const MAX_TOPIC: usize = 1 << 20;

/// The longest command after the handshake: a topic, and the command's name.
pub(crate) const MAX_COMMAND: usize = MAX_TOPIC + 16;

/// What one peer's subscriptions may take in a publisher, each its topic and 256 bytes: about a million.
pub const MAX_PEER_SUBSCRIPTION_BYTES: usize = 256 << 20;

/// What those of all its peers may take.
pub const MAX_SUBSCRIPTION_BYTES: usize = 2 << 30;

/// The peers of one socket, with those that have left messages unread. Past it, more wait to be
/// accepted.
pub const MAX_PEERS: usize = 131_072;

/// The default [marks](crate::Options::send_mark). A lower one is kept exactly; this one and
/// higher ones are the least that a socket will hold, as they are in libzmq.
pub const MARK: usize = 1000;

/// The default [`receive_bytes`](crate::Options::receive_bytes).
pub const RECEIVE_BYTES: usize = 64 << 20;

/// The default [`send_bytes`](crate::Options::send_bytes): a full mark of 1 MiB messages.
pub const SEND_BYTES: usize = 1 << 30;

/// A part of this size or more crosses shared memory as a loan.
#[doc(hidden)]
pub const LOAN_FROM: usize = farlane_fabric::parts::LOAN_FROM;

/// The loans that a receiver keeps from one peer. It copies further ones out.
#[doc(hidden)]
pub const HELD_LOANS: usize = 16;

/// The events that a [`Monitor`](crate::Monitor) holds. Further ones are counted and dropped.
pub const MONITOR_EVENTS: usize = 65_536;

/// The shared buffers that a sender keeps for one peer, and their bytes. Past either, it copies.
pub(crate) const PEER_LOANS: (usize, usize) = (crate::wire::frame::Whereabouts::SLOTS, 128 << 20);

/// The same for a whole socket.
pub(crate) const SOCKET_LOANS: (usize, usize) = (256, 512 << 20);

/// What either end queues beyond a mark of [`MARK`] or more. It stands in for the kernel's buffers,
/// which programs written for libzmq count on without knowing it.
pub(crate) const SLACK: usize = 4 << 20;

/// The most messages of credit that a receiver that keeps up comes to give.
pub(crate) const MAX_WINDOW: u64 = 65_536;

/// What a peer may have waiting however full the socket is, so that others' large messages do not
/// shut out its small ones; and what all peers together may have so.
pub(crate) const ALLOWANCE: usize = 8 << 10;
pub(crate) const ALLOWANCES: usize = 8 << 20;

/// When unfinished messages fill a socket, one peer may finish its own. If it sends fewer bytes
/// than this in this time, it is cut off, since all the others are waiting for it.
pub(crate) const LEAST_HEADWAY: (usize, Duration) = (64 << 10, Duration::from_secs(10));

/// Commands that may wait for a peer that reads nothing, in bytes. Further ones are put off.
pub(crate) const UNSENT_COMMANDS: usize = 64 << 10;

/// How long a move to another lane may take before both ends stay on ZMTP.
pub(crate) const MOVE_TIME: Duration = Duration::from_secs(15);

/// After this long unused, a connection gives its buffers back.
pub(crate) const TRIM_AFTER: Duration = Duration::from_secs(1);
