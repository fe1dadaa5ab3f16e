//! The options of PLAIN and CURVE. They may come in any order, and the last chooses the mechanism.

use std::ffi::c_int;

use farlane_mq::{Key, Keypair, Security};

use super::{Reply, Value};
use crate::abi::{Errno, Result};
use crate::{keys, zmq};

#[derive(Default)]
pub struct Mechanism {
    /// `ZMQ_NULL`, which is 0, or another.
    number: c_int,
    is_server: bool,
    name: Vec<u8>,
    password: Vec<u8>,
    public: [u8; 32],
    secret: [u8; 32],
    server: [u8; 32],
}

/// A key is its 32 bytes, or 40 characters, or those and a zero.
fn key(value: Value) -> Result<[u8; 32]> {
    value.exactly().or_else(|_| keys::parse(value.text()?).map(|Key(bytes)| bytes))
}

impl Mechanism {
    pub(super) fn set(&mut self, option: c_int, value: Value) -> Result<Security> {
        match option {
            zmq::PLAIN_SERVER | zmq::CURVE_SERVER => self.is_server = value.switch()?,
            zmq::PLAIN_USERNAME | zmq::PLAIN_PASSWORD if value.0.is_none() => {}
            zmq::PLAIN_USERNAME => (self.name, self.is_server) = (value.short()?.into(), false),
            zmq::PLAIN_PASSWORD => (self.password, self.is_server) = (value.short()?.into(), false),
            zmq::CURVE_PUBLICKEY => self.public = key(value)?,
            zmq::CURVE_SECRETKEY => self.secret = key(value)?,
            _ => (self.server, self.is_server) = (key(value)?, false),
        }
        self.number = match option {
            zmq::PLAIN_SERVER | zmq::CURVE_SERVER if !self.is_server => zmq::NULL,
            _ if value.0.is_none() => zmq::NULL,
            zmq::PLAIN_SERVER..=zmq::PLAIN_PASSWORD => zmq::PLAIN,
            _ => zmq::CURVE,
        };
        Ok(self.security())
    }

    fn security(&self) -> Security {
        let (public, secret, server) = (Key(self.public), Key(self.secret), Key(self.server));
        match (self.number, self.is_server) {
            (zmq::PLAIN, true) => Security::PlainServer,
            (zmq::PLAIN, false) => {
                Security::PlainClient { name: self.name.clone(), password: self.password.clone() }
            }
            (zmq::CURVE, true) => Security::CurveServer(Keypair::from_secret(secret)),
            (zmq::CURVE, false) => {
                Security::CurveClient { keys: Keypair { public, secret }, server }
            }
            _ => Security::Null,
        }
    }

    pub(super) fn get(&self, option: c_int, reply: Reply) -> Result<()> {
        let key = match option {
            zmq::MECHANISM => return reply.int(self.number),
            zmq::PLAIN_SERVER => return reply.int(self.is_server && self.number == zmq::PLAIN),
            zmq::CURVE_SERVER => return reply.int(self.is_server && self.number == zmq::CURVE),
            zmq::PLAIN_USERNAME => return reply.text(&self.name),
            zmq::PLAIN_PASSWORD => return reply.text(&self.password),
            zmq::CURVE_PUBLICKEY => self.public,
            zmq::CURVE_SECRETKEY => self.secret,
            _ => self.server,
        };
        match reply.room.len() {
            32 => reply.bytes(&key),
            41 => reply.text(Key(key).to_string()),
            _ => Err(Errno::INVAL),
        }
    }
}
