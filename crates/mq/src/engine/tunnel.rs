//! Reaching a peer through a SOCKS proxy, between connecting and greeting.

use super::{Engine, Timer};
use crate::link::{Carrier, Stage};
use crate::pipe::PipeId;
use crate::wire::socks;
use crate::{Failure, Lane};

impl Engine {
    /// The pipe has connected to its proxy.
    pub(super) fn greet_proxy(&mut self, id: PipeId) {
        let timeout = self.pipes[id].options.handshake_timeout;
        self.set_timer(Timer::Stage(id), timeout);
        let setup = self.pipes[id].connection().setup();
        // A move would go round the proxy.
        (setup.stage, setup.handshake.offer.lane) = (Stage::Tunnel(Vec::new()), Some(Lane::Tcp));
        self.say_to_proxy(id, &socks::HELLO);
    }

    /// True if the proxy has said anything.
    pub(super) fn hear_proxy(&mut self, id: PipeId) -> Result<bool, Failure> {
        let connection = self.pipes[id].connection();
        let (Some(Stage::Tunnel(heard)), carrier @ Carrier::Kernel(_)) =
            (connection.setup.as_mut().map(|it| &mut it.stage), &mut connection.control.carrier)
        else {
            unreachable!("the caller has looked")
        };
        let (before, missing) = (heard.len(), socks::missing(heard)?);
        heard.reserve(missing);
        carrier.read(heard, missing, None)?;
        match (heard.len(), socks::missing(heard)?) {
            (len, _) if len == before => return Ok(false),
            (socks::CHOICE, _) => {
                let peer = self.dials[&id].beyond.as_ref().expect("it has a proxy");
                self.say_to_proxy(id, &socks::request(&peer.host, peer.port));
            }
            (_, 0) => self.begin(id, None),
            _ => {}
        }
        Ok(true)
    }

    fn say_to_proxy(&mut self, id: PipeId, bytes: &[u8]) {
        self.pipes[id].connection().control.ahead.extend_from_slice(bytes);
        self.pipes.flush(id);
    }
}
