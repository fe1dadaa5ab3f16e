//! Every bound that locks have, with its reason.

use std::time::Duration;

/// The bytes in a lock's name, as in a volume's.
pub const MAX_NAME: usize = 200;

/// The default [lease](crate::Options::lease).
pub const LEASE: Duration = Duration::from_secs(5);

/// The shortest lease, which a busy host can just keep; and the longest, for which one absent client
/// can hold up a restarted server.
pub const LEASES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(60);

/// A client trusts its locks for this part of a lease, counted from when it sent the renewal. Of the
/// rest, clocks that each drift by up to 1% take a fifth, and the remainder is the program's to stop in.
pub const TRUSTED_PERCENT: u32 = 90;

/// How many later requests may go ahead of a waiter, for each level that their priority is above its.
pub const OVERTAKES: u64 = 64;

/// The holds and waits of one client: by default, and at most.
pub const CLIENT_CLAIMS: usize = 1 << 20;
/// See [`CLIENT_CLAIMS`].
pub const MAX_CLIENT_CLAIMS: usize = 1 << 21;

/// The default for those of a tenant.
pub const TENANT_CLAIMS: usize = 1 << 21;

/// Those of a whole server, which take about 1.8 GiB with short names.
pub const MAX_CLAIMS: usize = 1 << 24;

/// The clients of a tenant by default, and of a whole server.
pub const TENANT_CLIENTS: usize = 4096;
/// See [`TENANT_CLIENTS`].
pub const MAX_CLIENTS: usize = 16_384;

/// The entries of a [listing](crate::list), which is made while the locks wait.
pub const MAX_LISTED: usize = 10_000;

/// The claims on one lock that a switch can hold. A lock that has more stays at its server.
pub const MAX_SWITCH_QUEUE: u32 = 256;

/// The bytes in the name of a lock that a switch can hold.
pub const MAX_SWITCH_NAME: usize = 64;

/// A switch's slots, each for one hold or wait: by default, and at most. Each takes about 400 bytes.
pub const SWITCH_SLOTS: u32 = 1 << 14;
/// See [`SWITCH_SLOTS`].
pub const MAX_SWITCH_SLOTS: u32 = 1 << 18;

/// The servers of one switch.
pub const MAX_SWITCH_SERVERS: usize = 64;

/// The clients and the tenants that a switch can know, of all its servers. Others are served by those.
pub const MAX_SWITCH_CLIENTS: u32 = 1 << 15;
/// See [`MAX_SWITCH_CLIENTS`].
pub const MAX_SWITCH_TENANTS: u32 = 1 << 12;

/// How long a server waits for a silent switch, before it recovers its locks without it.
#[doc(hidden)]
pub const SWITCH_SILENCE: Duration = Duration::from_secs(1);

/// The parts into which a cluster divides its locks.
pub const SHARDS: usize = 256;

/// The nodes of a cluster. With more, some would have no shard, and a client in trouble asks them all.
pub const MAX_NODES: usize = 64;

/// The operations that a client has unanswered. Their datagrams fit a default socket's buffer.
pub(crate) const WINDOW: usize = 1024;

/// A token's low bits count, and the rest are its epoch.
pub(crate) const COUNTER_BITS: u32 = 40;

/// Tokens stay below 2^63, so that any language can compare them.
pub(crate) const LAST_EPOCH: u64 = (1 << (63 - COUNTER_BITS)) - 4;
