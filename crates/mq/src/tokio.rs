//! Sockets for async code. They wait in tokio's reactor, and take no thread of their own.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> farlane_mq::Result<()> {
//! use farlane_mq::{Context, Pull, Push};
//!
//! let context = Context::new()?;
//! let (mut push, mut pull) = (Push::new(&context)?.into_async()?, Pull::new(&context)?.into_async()?);
//! push.connect(&pull.bind("tcp://127.0.0.1:*")?)?;
//! push.send("hello").await?;
//! assert_eq!(pull.recv().await?, "hello");
//! # Ok(())
//! # }
//! ```

use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::time::Duration;

use ::tokio::io::Interest;
use ::tokio::io::unix::AsyncFd;

use crate::kind::{Publishes, Receives, Role, Sends};
use crate::{Error, Flags, Loan, Message, Result};

/// A socket whose sends and receives are async. Its other calls never wait, and are those of the
/// [`Socket`](crate::Socket) that it dereferences to.
///
/// A future that is dropped has sent or received nothing, so use tokio's timeouts and `select!`.
#[derive(Debug)]
pub struct Socket<R: Role> {
    descriptor: AsyncFd<OwnedFd>,
    socket: crate::Socket<R>,
}

impl<R: Role> crate::Socket<R> {
    /// The same socket, for the tokio runtime that this is called in.
    pub fn into_async(mut self) -> Result<Socket<R>> {
        let own = self.descriptor()?.try_clone_to_owned().map_err(unwatchable)?;
        // SAFETY: it owns the descriptor, which so stays open and the same.
        let descriptor = unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) };
        Ok(Socket {
            descriptor: descriptor.map_err(|error| unwatchable(error.into()))?,
            socket: self,
        })
    }
}

fn unwatchable(error: std::io::Error) -> Error {
    Error::System {
        action: "wait in tokio's reactor".into(),
        errno: error.raw_os_error().unwrap_or(libc::EIO),
    }
}

impl<R: Role> Socket<R> {
    async fn until_ready<T>(
        &mut self,
        mut call: impl FnMut(&mut crate::Socket<R>) -> Result<T>,
    ) -> Result<T> {
        // A socket that is always ready must not keep other tasks from running.
        ::tokio::task::coop::consume_budget().await;
        loop {
            match call(&mut self.socket) {
                Err(Error::NotReady) => {
                    self.descriptor.readable().await.map_err(unwatchable)?.clear_ready()
                }
                result => return result,
            }
        }
    }
}

impl<R: Sends> Socket<R> {
    /// As [`Socket::send`](crate::Socket::send).
    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.until_ready(|socket| socket.send_with(&bytes, Flags::DONT_WAIT)).await
    }

    /// As [`Socket::send_message`](crate::Socket::send_message).
    pub async fn send_message(&mut self, part: &Message, flags: Flags) -> Result<()> {
        self.until_ready(|socket| socket.send_message(part, flags | Flags::DONT_WAIT)).await
    }

    /// As [`Socket::send_parts`](crate::Socket::send_parts).
    pub async fn send_parts(&mut self, parts: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<()> {
        let mut parts = parts.into_iter().peekable();
        let Some(first) = parts.next() else { return Ok(()) };
        let more = if parts.peek().is_some() { Flags::MORE } else { Flags::empty() };
        self.until_ready(|socket| socket.send_with(&first, more | Flags::DONT_WAIT)).await?;
        self.socket.send_parts(parts)
    }

    /// As [`Socket::loan`](crate::Socket::loan).
    pub async fn loan(&mut self, len: usize) -> Result<Loan<'_>> {
        let buffer = self.until_ready(|socket| socket.core.buffer(len, Flags::DONT_WAIT)).await?;
        Ok(Loan::new(&mut self.socket.core, buffer))
    }
}

impl<R: Receives> Socket<R> {
    /// As [`Socket::recv`](crate::Socket::recv).
    pub async fn recv(&mut self) -> Result<Message> {
        let mut part = Message::new();
        self.until_ready(|socket| socket.recv_into(&mut part, Flags::DONT_WAIT))
            .await
            .map(|()| part)
    }

    /// As [`Socket::recv_parts`](crate::Socket::recv_parts).
    pub async fn recv_parts(&mut self) -> Result<Vec<Message>> {
        let first = self.recv().await?;
        let rest = if first.more() { self.socket.recv_parts()? } else { Vec::new() };
        Ok([first].into_iter().chain(rest).collect())
    }
}

impl<R: Publishes> Socket<R> {
    /// As [`Socket::wait_for_subscribers`](crate::Socket::wait_for_subscribers).
    pub async fn wait_for_subscribers(&mut self, count: usize) -> Result<usize> {
        self.until_ready(|socket| socket.wait_for_subscribers(count, Some(Duration::ZERO))).await
    }
}

impl<R: Role> Deref for Socket<R> {
    type Target = crate::Socket<R>;

    fn deref(&self) -> &Self::Target {
        &self.socket
    }
}

impl<R: Role> DerefMut for Socket<R> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.socket
    }
}
