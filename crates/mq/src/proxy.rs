//! Passing messages between two sockets, both ways.

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::kind::Role;
use crate::poll::poll_masked;
use crate::{Error, Flags, Item, Kind, Message, Ready, Result, Socket};

/// How many messages go one way before the other has its turn.
const BURST: usize = 1000;

/// Passes each message that one socket receives to the other, as between a ROUTER and a DEALER, an
/// XSUB and an XPUB, or a PULL and a PUSH. While one is full, the other is not read.
#[derive(Debug)]
pub struct Proxy<'a> {
    front: &'a mut Socket,
    back: Option<&'a mut Socket>,
    capture: Option<&'a mut Socket>,
    control: Option<&'a mut Socket>,
    /// Messages and bytes: received and sent at the front, and likewise at the back.
    statistics: [[u64; 2]; 4],
    is_paused: bool,
}

impl<'a> Proxy<'a> {
    /// A proxy between two sockets.
    pub fn new(front: &'a mut Socket<impl Role>, back: &'a mut Socket<impl Role>) -> Self {
        Self { back: Some(back.as_any()), ..Self::echo(front) }
    }

    /// A proxy that sends a socket's messages out by the same socket.
    pub fn echo(socket: &'a mut Socket<impl Role>) -> Self {
        let (front, statistics) = (socket.as_any(), Default::default());
        Self { front, back: None, capture: None, control: None, statistics, is_paused: false }
    }

    /// Sends every message to this socket too.
    pub fn capture(self, socket: &'a mut Socket<impl Role>) -> Self {
        Self { capture: Some(socket.as_any()), ..self }
    }

    /// Takes commands from this socket: `PAUSE`, `RESUME`, `TERMINATE` and `STATISTICS`.
    ///
    /// The last is answered with eight 64-bit numbers in this machine's byte order: the messages and
    /// bytes received at the front, those sent there, and the same for the back. A REP answers the
    /// others with an empty message.
    pub fn control(self, socket: &'a mut Socket<impl Role>) -> Self {
        Self { control: Some(socket.as_any()), ..self }
    }

    /// Runs until it is told to `TERMINATE`, or a call fails: with [`Error::Terminated`], for one.
    pub fn run(mut self) -> Result<()> {
        // A busy proxy seldom sleeps, so signals are kept for when it asks the kernel.
        let blocks = self.front.options()?.interruptible;
        let mask =
            blocks.then(|| SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK).ok()).flatten();
        let outcome = self.serve(mask.as_ref());
        let _ = mask.map(|mask| mask.thread_set_mask());
        outcome
    }

    fn serve(&mut self, mask: Option<&SigSet>) -> Result<()> {
        let mut part = Message::new();
        loop {
            // A direction waits for a message while its far side has room, and else for that room.
            let mut wanted = [Ready::empty(); 2];
            for from in (0..=usize::from(self.back.is_some()))
                .filter(|_| !self.is_paused)
                .collect::<Vec<_>>()
            {
                let to = if self.back.is_some() { 1 - from } else { from };
                match self.pass(from, to, &mut part)? {
                    Ready::READ => wanted[from] |= Ready::READ,
                    _ => wanted[to] |= Ready::WRITE,
                }
            }
            let control = self.control.as_mut().map(|socket| Item::socket(socket, Ready::READ));
            let back = self.back.as_mut().map(|socket| Item::socket(socket, wanted[1]));
            let mut items: Vec<_> = control.into_iter().chain(back).collect();
            items.push(Item::socket(self.front, wanted[0]));
            poll_masked(&mut items, None, mask)?;
            if items[0].ready().contains(Ready::READ) && !self.obey()? {
                return Ok(());
            }
        }
    }

    fn side(&mut self, side: usize) -> &mut Socket {
        self.back.as_deref_mut().filter(|_| side == 1).unwrap_or(self.front)
    }

    /// Passes a burst of messages on, and says what the next one needs.
    fn pass(&mut self, from: usize, to: usize, part: &mut Message) -> Result<Ready> {
        for _ in 0..BURST {
            if !self.side(from).core.is_ready(Ready::READ)? {
                break;
            }
            // A REP that is to answer itself has no room until it has received.
            if from != to && !self.side(to).core.is_ready(Ready::WRITE)? {
                return Ok(Ready::WRITE);
            }
            let (mut parts, mut bytes) = (Vec::new(), 0);
            self.side(from).recv_into(part, Flags::DONT_WAIT)?;
            while part.more() {
                parts.push(std::mem::take(part));
                self.side(from).recv_into(part, Flags::DONT_WAIT)?;
            }
            for part in parts.iter().chain([&*part]) {
                let flags = if part.more() { Flags::MORE } else { Flags::empty() };
                self.capture
                    .iter_mut()
                    .try_for_each(|capture| capture.send_message(part, flags))?;
                self.side(to).send_message(part, flags)?;
                bytes += part.len() as u64;
            }
            let sent = if from == to { 3 } else { 2 * to + 1 };
            for [messages, total] in
                self.statistics.get_disjoint_mut([2 * from, sent]).expect("they differ")
            {
                (*messages, *total) = (*messages + 1, *total + bytes);
            }
        }
        Ok(Ready::READ)
    }

    /// Follows a command, if there is one. False if it was to stop.
    fn obey(&mut self) -> Result<bool> {
        let Some(control) = self.control.as_deref_mut() else { return Ok(true) };
        let command = control.recv_parts()?.swap_remove(0);
        match &*command {
            b"STATISTICS" => {
                let numbers =
                    self.statistics.as_flattened().iter().map(|number| number.to_ne_bytes());
                return control.send_parts(numbers).map(|()| true);
            }
            b"PAUSE" | b"RESUME" => self.is_paused = command == "PAUSE",
            b"TERMINATE" => {}
            _ => {
                let known = "PAUSE, RESUME, TERMINATE or STATISTICS";
                return Err(Error::invalid(format!(
                    "{command:?} is no command of a proxy; send {known}"
                )));
            }
        }
        if control.kind()? == Kind::Rep {
            control.send([])?;
        }
        Ok(command != "TERMINATE")
    }
}
