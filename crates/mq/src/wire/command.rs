//! The commands that follow the handshake.

use super::{put_short, take_short};
use crate::Violation;

/// The most of a ping's context that is sent back.
const CONTEXT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command<'a> {
    /// The time to live is in tenths of a second.
    Ping {
        ttl: u16,
        context: &'a [u8],
    },
    Pong(&'a [u8]),
    Subscribe(&'a [u8]),
    Cancel(&'a [u8]),

    /// How many messages may have been sent in all, on this connection.
    Credit(u64),
    /// Send no more.
    Withdraw,
    /// No message follows.
    Withdrawn,
    /// The buffer in this slot will not be lent again.
    Forget(u8),

    /// From the end that bound: join me, at this socket if the lane is shm.
    Meet(&'a [u8]),
    /// From the end that connected: I have.
    Met,
    /// From the end that bound: messages take the lane.
    Move,
    /// From either, in place of its next step: they stay here, for this reason.
    Stay(&'a [u8]),

    /// One of a later version's, which is passed over.
    Unknown,
}

impl<'a> Command<'a> {
    pub fn parse(mut body: &'a [u8]) -> Result<Self, Violation> {
        let name = take_short(&mut body).ok_or(Violation::MalformedCommand)?;
        let command = match name {
            b"PING" => body.split_first_chunk().map(|(ttl, context)| Self::Ping {
                ttl: u16::from_be_bytes(*ttl),
                context: &context[..context.len().min(CONTEXT)],
            }),
            b"PONG" => Some(Self::Pong(body)),
            b"SUBSCRIBE" => Some(Self::Subscribe(body)),
            b"CANCEL" => Some(Self::Cancel(body)),
            b"CREDIT" => body.first_chunk().map(|limit| Self::Credit(u64::from_be_bytes(*limit))),
            b"WITHDRAW" => Some(Self::Withdraw),
            b"WITHDRAWN" => Some(Self::Withdrawn),
            b"FORGET" => body.first().copied().map(Self::Forget),
            b"MEET" => Some(Self::Meet(body)),
            b"MET" => Some(Self::Met),
            b"MOVE" => Some(Self::Move),
            b"STAY" => Some(Self::Stay(body)),
            _ => Some(Self::Unknown),
        };
        command.ok_or(Violation::MalformedCommand)
    }

    /// Adds the body of its frame.
    pub fn put(self, bytes: &mut Vec<u8>) {
        let (name, fixed, rest): (&[u8], &[u8], &[u8]) = match self {
            Self::Ping { ttl, context } => (b"PING", &ttl.to_be_bytes(), context),
            Self::Pong(context) => (b"PONG", &[], context),
            Self::Subscribe(topic) => (b"SUBSCRIBE", &[], topic),
            Self::Cancel(topic) => (b"CANCEL", &[], topic),
            Self::Credit(limit) => (b"CREDIT", &limit.to_be_bytes(), &[]),
            Self::Withdraw => (b"WITHDRAW", &[], &[]),
            Self::Withdrawn => (b"WITHDRAWN", &[], &[]),
            Self::Forget(slot) => (b"FORGET", &[slot], &[]),
            Self::Meet(name) => (b"MEET", &[], name),
            Self::Met => (b"MET", &[], &[]),
            Self::Move => (b"MOVE", &[], &[]),
            Self::Stay(reason) => (b"STAY", &[], reason),
            Self::Unknown => unreachable!("it is only ever received"),
        };
        put_short(bytes, name);
        bytes.extend_from_slice(fixed);
        bytes.extend_from_slice(rest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reads_as_it_was_written() {
        use Command::*;
        let all = [Ping { ttl: 300, context: b"hi" }, Pong(b"hi"), Subscribe(b""), Cancel(b"a")];
        let added = [Credit(1 << 40), Withdraw, Withdrawn, Forget(9), Meet(b".0"), Met, Move];
        for command in all.into_iter().chain(added).chain([Stay(b"no")]) {
            let mut body = Vec::new();
            command.put(&mut body);
            assert_eq!(Command::parse(&body), Ok(command));
        }
    }

    #[test]
    fn a_short_one_is_refused_and_a_new_one_passed_over() {
        for body in [&b""[..], b"\x09PING", b"\x04PING\0", b"\x06CREDIT\0\0"] {
            assert_eq!(Command::parse(body), Err(Violation::MalformedCommand));
        }
        assert_eq!(Command::parse(b"\x04JOINgroup"), Ok(Command::Unknown));
    }
}
