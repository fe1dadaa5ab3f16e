//! Watches where another process's socket calls point. `strace` shows the bytes, but not that.

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::mpsc;

use nix::sys::ptrace::{self, Options};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::{Running, skip};

/// The memory that was sent from, and received into.
#[derive(Default)]
pub struct Traffic {
    pub sent: Vec<Range<u64>>,
    pub received: Vec<Range<u64>>,
}

/// Traces a server's threads during `work`, and then kills it.
pub fn trace(server: &mut Running, work: impl FnOnce()) -> Traffic {
    let (pid, (tell, hear)) = (server.child.id() as i32, mpsc::channel());
    let tracer = std::thread::spawn(move || {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let threads = threads.map(|it| it.unwrap().file_name().to_str().unwrap().parse().unwrap());
        // The first thread only waits for a signal, and is left for its parent to reap.
        for thread in threads.filter(|&it| it != pid).map(Pid::from_raw) {
            ptrace::seize(thread, Options::PTRACE_O_TRACESYSGOOD)
                .unwrap_or_else(|error| skip(format_args!("it takes ptrace: {error}")));
            ptrace::interrupt(thread).unwrap();
        }
        tell.send(()).unwrap();
        follow(&File::open(format!("/proc/{pid}/mem")).unwrap())
    });
    hear.recv().unwrap();
    work();
    server.kill();
    tracer.join().unwrap()
}

fn follow(memory: &File) -> Traffic {
    let (mut traffic, mut calls) = (Traffic::default(), HashMap::new());
    while let Ok(status) = waitpid(None, Some(WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD)) {
        if let WaitStatus::PtraceSyscall(thread) = status
            && let Ok(call) = ptrace::syscall_info(thread)
        {
            if call.op == libc::PTRACE_SYSCALL_INFO_ENTRY {
                // SAFETY: `op` says which part of the union is filled.
                let entry = unsafe { call.u.entry };
                calls.insert(thread, vectors(memory, entry.nr as i64, entry.args));
            } else if let Some(Some((sends, vectors))) = calls.remove(&thread) {
                // SAFETY: likewise.
                let mut left = unsafe { call.u.exit }.sval.max(0) as u64;
                for [start, len] in vectors {
                    let moved = if sends { &mut traffic.sent } else { &mut traffic.received };
                    moved.push(start..start + len.min(left));
                    left -= len.min(left);
                }
            }
        }
        let _ = ptrace::syscall(status.pid().unwrap(), None);
    }
    traffic
}

/// Whether a call sends, and the address and length of each of its buffers.
fn vectors(memory: &File, number: i64, arguments: [u64; 6]) -> Option<(bool, Vec<[u64; 2]>)> {
    let pair = |address| {
        let mut bytes = [[0; 8]; 2];
        memory.read_exact_at(bytes.as_flattened_mut(), address).ok()?;
        Some(bytes.map(u64::from_ne_bytes))
    };
    let vectors = match number {
        libc::SYS_sendto | libc::SYS_recvfrom => vec![[arguments[1], arguments[2]]],
        libc::SYS_sendmsg | libc::SYS_recvmsg => {
            let [first, count] =
                pair(arguments[1] + std::mem::offset_of!(libc::msghdr, msg_iov) as u64)?;
            (0..count).map(|index| pair(first + 16 * index)).collect::<Option<_>>()?
        }
        _ => return None,
    };
    Some((matches!(number, libc::SYS_sendto | libc::SYS_sendmsg), vectors))
}
