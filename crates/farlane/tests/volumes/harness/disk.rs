//! A disk with a volatile cache, beneath the kernel: the one file of a FUSE file system.

use std::ffi::OsStr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{BackgroundSession, FileAttr, FileType, Filesystem, Request, TimeOrNow};
use fuser::{ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite};

use super::{need, sh, shell, skip};

/// Gives this process and its children mounts of their own, which end with them.
pub fn private_mounts() {
    // SAFETY: this changes no memory and no descriptor.
    if unsafe { libc::unshare(libc::CLONE_NEWNS) } != 0 {
        skip("it takes the right to mount file systems");
    }
    need("mount --make-rprivate /");
}

/// Unmounted on drop.
pub struct Mount(&'static str);

impl Mount {
    pub fn new(what: &str, at: &'static str) -> Self {
        need(&format!("mkdir -p {at} && mount {what} {at}"));
        Self(at)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = shell(&format!("umount {0} || umount -l {0}", self.0)).output();
    }
}

/// A block device over a file, which goes when nobody has it open any more.
pub struct Loop {
    pub path: String,
    _open: std::fs::File,
}

impl Loop {
    pub fn over(file: &str) -> Self {
        let path = need(&format!("losetup --find --show {file}"));
        let device = Self { _open: std::fs::File::open(&path).unwrap(), path };
        sh(&format!("losetup --detach {}", device.path));
        device
    }
}

type Held = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Platter {
    /// What reads find, and what is there after a power cut.
    cache: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<(usize, Vec<u8>)>,
    pub syncs: usize,
    pub fails_syncs: bool,
    /// While this is set, writes and syncs are not answered.
    pub stalls: bool,
    held: Vec<Held>,
}

impl Platter {
    /// What a power cut would leave now: all that was synced, and some of the rest.
    pub fn after_power_cut(&self, random: &mut fastrand::Rng) -> Vec<u8> {
        let mut image = self.durable.clone();
        for (offset, bytes) in self.unsynced.iter().filter(|_| random.bool()) {
            image[*offset..][..bytes.len()].copy_from_slice(bytes);
        }
        image
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn release(&mut self) {
        self.stalls = false;
        self.held.drain(..).for_each(|answer| answer());
    }

    fn answer(&mut self, answer: impl FnOnce() + Send + 'static) {
        if self.stalls { self.held.push(Box::new(answer)) } else { answer() }
    }
}

/// The file `fuse/disk`.
pub struct Disk {
    platter: Arc<Mutex<Platter>>,
    _session: BackgroundSession,
}

impl Disk {
    pub const PATH: &str = "fuse/disk";

    pub fn new(len: usize) -> Self {
        private_mounts();
        let platter = Platter { cache: vec![0; len], durable: vec![0; len], ..Platter::default() };
        let platter = Arc::new(Mutex::new(platter));
        std::fs::create_dir("fuse").unwrap();
        match fuser::spawn_mount2(Files(platter.clone()), "fuse", &[]) {
            Ok(session) => Self { platter, _session: session },
            Err(error) => skip(format_args!("it takes FUSE: {error}")),
        }
    }

    pub fn platter(&self) -> MutexGuard<'_, Platter> {
        self.platter.lock().unwrap()
    }
}

struct Files(Arc<Mutex<Platter>>);

impl Files {
    fn attributes(&self, ino: u64) -> FileAttr {
        let size = self.0.lock().unwrap().cache.len() as u64;
        let kind =
            if ino == fuser::FUSE_ROOT_ID { FileType::Directory } else { FileType::RegularFile };
        let [atime, mtime, ctime, crtime] = [UNIX_EPOCH; 4];
        FileAttr {
            ino,
            size,
            blocks: size / 512,
            atime,
            mtime,
            ctime,
            crtime,
            kind,
            perm: 0o700,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }
}

const FOR_EVER: Duration = Duration::from_secs(1 << 20);

impl Filesystem for Files {
    fn lookup(&mut self, _: &Request, _: u64, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&FOR_EVER, &self.attributes(2), 0);
    }

    fn getattr(&mut self, _: &Request, ino: u64, _: Option<u64>, reply: ReplyAttr) {
        reply.attr(&FOR_EVER, &self.attributes(ino));
    }

    /// Its size never changes.
    fn setattr(
        &mut self,
        request: &Request,
        ino: u64,
        _: Option<u32>,
        _: Option<u32>,
        _: Option<u32>,
        _: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<u64>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<u32>,
        reply: ReplyAttr,
    ) {
        self.getattr(request, ino, None, reply);
    }

    fn open(&mut self, _: &Request, _: u64, _: i32, reply: ReplyOpen) {
        reply.opened(0, fuser::consts::FOPEN_DIRECT_IO);
    }

    fn read(
        &mut self,
        _: &Request,
        _: u64,
        _: u64,
        offset: i64,
        len: u32,
        _: i32,
        _: Option<u64>,
        reply: ReplyData,
    ) {
        let platter = self.0.lock().unwrap();
        let rest = platter.cache.get(offset as usize..).unwrap_or_default();
        reply.data(&rest[..rest.len().min(len as usize)]);
    }

    fn write(
        &mut self,
        _: &Request,
        _: u64,
        _: u64,
        offset: i64,
        bytes: &[u8],
        _: u32,
        _: i32,
        _: Option<u64>,
        reply: ReplyWrite,
    ) {
        let (mut platter, len) = (self.0.lock().unwrap(), bytes.len());
        platter.cache[offset as usize..][..len].copy_from_slice(bytes);
        platter.unsynced.push((offset as usize, bytes.to_vec()));
        platter.answer(move || reply.written(len as u32));
    }

    fn fsync(&mut self, _: &Request, _: u64, _: u64, _: bool, reply: ReplyEmpty) {
        let platter = &mut *self.0.lock().unwrap();
        platter.syncs += 1;
        if platter.fails_syncs {
            platter.unsynced.clear();
            return reply.error(libc::EIO);
        }
        for (offset, bytes) in platter.unsynced.drain(..) {
            platter.durable[offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        platter.answer(move || reply.ok());
    }
}
