//! How two ends that already talk another way get the shm lane.
//!
//! The host opens a meeting and tells its guest the name and a secret. The guest joins, and says
//! that it has. So neither waits for anything here.

use std::os::fd::AsFd;

use super::directory::{self, Name, hidden_name};
use super::{Channel, trust::Trust};
use crate::error::During;
use crate::lanes::shm::{Ring, Rings, Shm};
use crate::sys::socket;
use crate::{Error, Result};

/// A socket in the runtime directory, for one guest.
pub struct Meeting {
    socket: Name,
    name: String,
}

impl Meeting {
    pub fn open() -> Result<Self> {
        let name = hidden_name();
        Ok(Self { socket: Name::take(&name)?, name })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The guest's side.
    pub fn join(name: &[u8], secret: &[u8; 16]) -> Result<Ring> {
        // A peer must not be able to send this end to a listener that has a real name.
        let name = str::from_utf8(name).ok().filter(|name| directory::is_hidden(name));
        let name = name.ok_or(Error::Protocol("a meeting under a name that is not hidden"))?;
        let channel = Channel::new(directory::connect(name)?)?;
        Trust::from_environment()?.admit(&channel, "client")?;
        let (rings, file) = Rings::create()?;
        socket::send_files(channel.socket.as_fd(), secret, &[file.as_fd()])
            .during("send the rings")?;
        Ok(Ring(Shm::new(channel.socket, rings)))
    }

    /// The host's side, once the guest has said that it has joined.
    pub fn admit(self, secret: &[u8; 16]) -> Result<Ring> {
        let socket = socket::accept(self.socket.socket.as_fd()).during("accept the peer")?;
        let channel = Channel::new(socket)?;
        Trust::from_environment()?.admit(&channel, "listener")?;
        let mut shown = [0; 16];
        let received = socket::receive_files(channel.socket.as_fd(), &mut shown, true)
            .during("receive the rings")?;
        let file = received.files.and_then(|mut files| files.pop()).filter(|_| shown == *secret);
        let file = file.ok_or(Error::Protocol("a guest without the secret or the rings"))?;
        Ok(Ring(Shm::new(channel.socket, Rings::join(file.as_fd())?)))
    }
}
