//! Every bound that targets and bridges enforce, with its reason.

use std::time::Duration;

/// The unit of a request's range, and the most that a crash cannot leave half written.
pub const SECTOR: u64 = 512;

/// The longest read or write. [`Volume`](crate::Volume) splits longer ones.
pub const MAX_TRANSFER: usize = 4 << 20;

/// The most unanswered requests on one queue, which bounds what a target holds for it.
pub const MAX_DEPTH: usize = 1024;

/// The most ranges in one [`Map`](crate::Map), which then says where it stopped.
pub const MAX_EXTENTS: usize = 1024;

/// The most connections that a target or a bridge keeps at once.
pub const MAX_INITIATORS: usize = 1024;

/// The most volumes of one target. Each file takes a descriptor.
pub const MAX_VOLUMES: usize = 4096;

/// The largest volume: 1 EiB, which keeps every sum of offsets far from wrapping.
pub const MAX_SIZE: u64 = 1 << 60;

/// The most connections to a target's doors at once.
#[doc(hidden)]
pub const MAX_VISITORS: usize = 1024;

/// How many of them are kept for Unix sockets.
#[doc(hidden)]
pub const LOCAL_VISITORS: usize = 128;

/// How many of them may be on a port and have opened no volume, and how many of those from one host.
#[doc(hidden)]
pub const MAX_STRANGERS: usize = 512;
/// See [`MAX_STRANGERS`]. Linux opens all of a controller's queues before it names a volume on any.
#[doc(hidden)]
pub const MAX_STRANGERS_OF_HOST: usize = 4 * MAX_DOOR_QUEUES;

/// The longest read or write through NBD or vhost-user. NBD's clients take this for granted.
pub const MAX_DOOR_TRANSFER: usize = 32 << 20;

/// The longest read or write through NVMe.
pub const MAX_NVME_TRANSFER: usize = 1 << 20;

/// The most commands on one of NVMe's queues.
pub const MAX_NVME_DEPTH: usize = 128;

/// The most I/O queues of an NVMe controller, and the most queues of a vhost-user device.
pub const MAX_DOOR_QUEUES: usize = 64;

/// The buffers that a door's connection may always have. More come from [`SHARED_BUFFERS`].
#[doc(hidden)]
pub const OWN_BUFFERS: usize = 1 << 20;

/// With this much in buffers, a door's connection waits before it takes another.
#[doc(hidden)]
pub const MOST_BUFFERS: usize = 8 << 20;

/// Beyond this much on one polling thread, connections get no more than [`OWN_BUFFERS`].
#[doc(hidden)]
pub const SHARED_BUFFERS: usize = 256 << 20;

/// The longest write that may ride in its message. Beyond it, the copies cost more than the
/// round trip that they save.
pub(crate) const MAX_INLINE: usize = 8 << 10;

/// The longest message that an initiator may send.
pub(crate) const MAX_REQUEST_MESSAGE: usize = 64 << 10;

/// The longest message that a target may send: a list of the most volumes.
pub(crate) const MAX_RESPONSE_MESSAGE: usize = 32 << 20;

/// The most credit that an initiator may offer. It is what a target holds if it stops reading.
pub(crate) const MAX_CREDIT: u64 = 16 << 20;

/// What a bridge holds for an end that takes nothing. A whole queue of the longest requests or
/// replies is less, so only a peer that ignores [`MAX_DEPTH`] gets there.
pub(crate) const MAX_HELD: usize = 32 << 20;

/// The memory through which a queue's data passes if the target cannot map its initiator's.
pub(crate) const STAGING: usize = 2 * MAX_TRANSFER;

/// The threads that may be in blocking calls on one volume.
pub(crate) const DISK_THREADS: usize = 16;

/// How long a target that is stopping waits for an initiator's transfers.
pub(crate) const LINGER: Duration = Duration::from_secs(5);

/// How long a target waits for a file's lock, which a killed target keeps until its last write
/// has landed.
pub(crate) const LOCK_WAIT: Duration = Duration::from_secs(2);

/// The regions of a guest's memory: as many as QEMU and KVM can have.
pub(crate) const MAX_GUEST_REGIONS: usize = 512;
