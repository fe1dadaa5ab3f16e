//! The 64 bytes that open a connection.

use crate::Violation;

pub(crate) const GREETING: usize = 64;

/// The mechanism of a second connection, which takes an earlier one to RDMA.
const JOIN: &str = "FARLANE";

const VERSION: usize = 10;
const MECHANISM: std::ops::Range<usize> = 12..32;
const AS_SERVER: usize = 32;
const SECRET: std::ops::Range<usize> = 48..64;

pub(crate) struct Greeting(pub [u8; GREETING]);

impl Greeting {
    pub fn new(mechanism: &str, as_server: bool) -> Self {
        let mut bytes = [0; GREETING];
        // libzmq reads the padding as an identity's length until it has seen the version.
        bytes[..MECHANISM.start].copy_from_slice(&[0xff, 0, 0, 0, 0, 0, 0, 0, 1, 0x7f, 3, 1]);
        bytes[MECHANISM][..mechanism.len()].copy_from_slice(mechanism.as_bytes());
        bytes[AS_SERVER] = as_server.into();
        Self(bytes)
    }

    pub fn joining(secret: &[u8; 16]) -> Self {
        let mut greeting = Self::new(JOIN, false);
        greeting.0[SECRET].copy_from_slice(secret);
        greeting
    }

    /// The greeting, once it is all there. An older peer is refused from the first bytes that show
    /// it, since it will send no more.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, Violation> {
        let fails =
            |at: usize, test: fn(u8) -> bool| bytes.get(at).is_some_and(|&byte| !test(byte));
        if fails(0, |byte| byte == 0xff)
            || fails(9, |byte| byte & 1 == 1)
            || fails(VERSION, |major| major >= 3)
        {
            return Err(Violation::Greeting);
        }
        Ok(bytes.first_chunk().copied().map(Self))
    }

    /// Whether it is older than 3.1, and so takes subscriptions as messages.
    pub fn is_3_0(&self) -> bool {
        self.0[VERSION..][..2] == [3, 0]
    }

    pub fn has_mechanism(&self, mechanism: &str) -> bool {
        self.0[MECHANISM] == Self::new(mechanism, false).0[MECHANISM]
    }

    pub fn joins(&self) -> Option<[u8; 16]> {
        self.0[SECRET].try_into().ok().filter(|_| self.has_mechanism(JOIN))
    }
}
