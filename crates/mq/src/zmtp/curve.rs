//! CurveZMQ: the boxes of its handshake, and of the frames that follow.

use crypto_box::aead::AeadInPlace;
use crypto_box::{Nonce, PublicKey, SalsaBox, SecretKey, Tag};
use farlane_fabric::parts::random;

use crate::wire::frame::{COMMAND, Header, MORE};
use crate::{Key, Keypair, Violation};

const TAG: usize = 16;
const COOKIE: usize = 96;
const MESSAGE: &[u8] = b"\x07MESSAGE";

/// Boxes between two keys. A nonce is a prefix and as many more bytes as make 24.
struct Boxes(SalsaBox);

impl Boxes {
    fn new(theirs: &Key, ours: &Key) -> Self {
        Self(SalsaBox::new(&PublicKey::from(theirs.0), &SecretKey::from(ours.0)))
    }

    /// Adds the end of the nonce, and then the box.
    fn seal(&self, out: &mut Vec<u8>, prefix: &[u8], nonce: &[u8], plain: &[&[u8]]) {
        out.extend_from_slice(nonce);
        let start = out.len();
        out.extend_from_slice(&[0; TAG]);
        plain.iter().for_each(|piece| out.extend_from_slice(piece));
        let (tag, text) = out[start..].split_at_mut(TAG);
        let made = self.0.encrypt_in_place_detached(&whole(prefix, nonce), b"", text);
        tag.copy_from_slice(&made.expect("only associated data is refused"));
    }

    /// Opens what `seal` added, in place.
    fn open<'a>(&self, prefix: &[u8], sealed: &'a mut [u8]) -> Result<&'a mut [u8], Violation> {
        let (nonce, rest) = sealed.split_at_mut(24 - prefix.len());
        let (tag, text) = rest.split_at_mut(TAG);
        let (nonce, tag) = (whole(prefix, nonce), Tag::from(fixed::<TAG>(tag)));
        let opened = self.0.decrypt_in_place_detached(&nonce, b"", text, &tag);
        opened.map(|()| text).map_err(|_| Violation::Cryptographic)
    }
}

fn whole(prefix: &[u8], rest: &[u8]) -> Nonce {
    prefix.iter().chain(rest).copied().collect()
}

/// The start of bytes whose length has been checked.
fn fixed<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("the length was checked")
}

/// The boxes between the two transient keys, with the counts that keep their nonces apart.
pub(crate) struct Cipher {
    boxes: Boxes,
    is_server: bool,
    sent: u64,
    seen: u64,
}

impl Cipher {
    /// What a frame grows by.
    pub const OVERHEAD: usize = MESSAGE.len() + 8 + TAG + 1;

    fn seal_next(&mut self, out: &mut Vec<u8>, prefix: &[u8], plain: &[&[u8]]) {
        self.sent += 1;
        self.boxes.seal(out, prefix, &self.sent.to_be_bytes(), plain);
    }

    fn open_next<'a>(
        &mut self,
        prefix: &[u8],
        sealed: &'a mut [u8],
    ) -> Result<&'a mut [u8], Violation> {
        let nonce = u64::from_be_bytes(fixed(sealed));
        if std::mem::replace(&mut self.seen, nonce) >= nonce {
            return Err(Violation::Sequence);
        }
        self.boxes.open(prefix, sealed)
    }

    fn prefix(from_server: bool) -> &'static [u8] {
        if from_server { b"CurveZMQMESSAGES" } else { b"CurveZMQMESSAGEC" }
    }

    /// Adds a frame that has another inside. There the command flag is the second bit.
    pub fn seal(&mut self, out: &mut Vec<u8>, flags: u8, body: &[u8]) {
        Header { flags: 0, len: Self::OVERHEAD + body.len() }.put(out);
        out.extend_from_slice(MESSAGE);
        let inner = flags & MORE | (flags & COMMAND) >> 1;
        self.seal_next(out, Self::prefix(self.is_server), &[&[inner], body]);
    }

    /// Turns the body of such a frame into that of the one inside, and gives its flags.
    pub fn open(&mut self, body: &mut Vec<u8>) -> Result<u8, Violation> {
        if !body.starts_with(MESSAGE) {
            return Err(Violation::UnexpectedCommand);
        }
        if body.len() < Self::OVERHEAD {
            return Err(Violation::MalformedMessage);
        }
        let inner = self.open_next(Self::prefix(!self.is_server), &mut body[MESSAGE.len()..])?[0];
        body.drain(..Self::OVERHEAD);
        Ok(inner & MORE | inner << 1 & COMMAND)
    }
}

/// A client that has said HELLO. Each step takes and gives the data of a command.
pub(super) struct Client {
    transient: Keypair,
    keys: Keypair,
    server: Key,
}

impl Client {
    pub fn hello(keys: &Keypair, server: &Key, out: &mut Vec<u8>) -> Self {
        let transient = Keypair::generate();
        out.extend([1, 0].iter().chain(&[0; 72]).chain(&transient.public.0));
        let boxes = Boxes::new(server, &transient.secret);
        boxes.seal(out, b"CurveZMQHELLO---", &1u64.to_be_bytes(), &[&[0; 64]]);
        Self { transient, keys: keys.clone(), server: *server }
    }

    pub fn initiate(
        self,
        welcome: &mut [u8],
        metadata: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<Cipher, Violation> {
        let Self { transient, keys, server } = self;
        if welcome.len() != 16 + TAG + 32 + COOKIE {
            return Err(Violation::MalformedWelcome);
        }
        let (theirs, cookie) =
            Boxes::new(&server, &transient.secret).open(b"WELCOME-", welcome)?.split_at(32);
        let (theirs, mut vouch) = (Key(fixed(theirs)), Vec::new());
        let vouched: [&[u8]; 2] = [&transient.public.0, &server.0];
        Boxes::new(&theirs, &keys.secret).seal(&mut vouch, b"VOUCH---", &nonce(), &vouched);
        let boxes = Boxes::new(&theirs, &transient.secret);
        let mut cipher = Cipher { boxes, is_server: false, sent: 1, seen: 0 };
        out.extend_from_slice(cookie);
        cipher.seal_next(out, b"CurveZMQINITIATE", &[&keys.public.0, &vouch, metadata]);
        Ok(cipher)
    }

    /// The server's metadata.
    pub fn read_ready(cipher: &mut Cipher, ready: &mut [u8]) -> Result<Vec<u8>, Violation> {
        if ready.len() < 8 + TAG {
            return Err(Violation::MalformedReady);
        }
        cipher.open_next(b"CurveZMQREADY---", ready).map(|metadata| metadata.to_vec())
    }
}

fn nonce() -> [u8; 16] {
    random()
}

/// A server that has said WELCOME.
pub(super) struct Server {
    cipher: Cipher,
    transient: Key,
    /// What the client's vouch must say: its transient key, and this end's own.
    vouched: [[u8; 32]; 2],
    /// The connection keeps its own state, so the cookie need only come back the same.
    cookie: [u8; COOKIE],
}

impl Server {
    pub fn welcome(keys: &Keypair, hello: &mut [u8], out: &mut Vec<u8>) -> Result<Self, Violation> {
        if hello.len() != 2 + 72 + 32 + 8 + TAG + 64 || hello[..2] != [1, 0] {
            return Err(Violation::MalformedHello);
        }
        let (theirs, signature) = hello[2 + 72..].split_at_mut(32);
        let (theirs, seen) = (Key(fixed(theirs)), u64::from_be_bytes(fixed(signature)));
        let boxes = Boxes::new(&theirs, &keys.secret);
        boxes.open(b"CurveZMQHELLO---", signature)?;
        let (transient, cookie) = (Keypair::generate(), random::<[u8; COOKIE]>());
        boxes.seal(out, b"WELCOME-", &nonce(), &[&transient.public.0, &cookie]);
        let boxes = Boxes::new(&theirs, &transient.secret);
        Ok(Self {
            cipher: Cipher { boxes, is_server: true, sent: 0, seen },
            transient: transient.secret,
            vouched: [theirs.0, keys.public.0],
            cookie,
        })
    }

    /// The client's public key, which it has proved to be its own, and its metadata.
    pub fn read_initiate(mut self, data: &mut [u8]) -> Result<(Cipher, Key, Vec<u8>), Violation> {
        const VOUCH: usize = 16 + TAG + 64;
        if data.len() < COOKIE + 8 + TAG + 32 + VOUCH {
            return Err(Violation::MalformedInitiate);
        }
        let (cookie, sealed) = data.split_at_mut(COOKIE);
        if *cookie != self.cookie {
            return Err(Violation::Cryptographic);
        }
        let (client, rest) = self.cipher.open_next(b"CurveZMQINITIATE", sealed)?.split_at_mut(32);
        let (client, (vouch, metadata)) = (Key(fixed(client)), rest.split_at_mut(VOUCH));
        if Boxes::new(&client, &self.transient).open(b"VOUCH---", vouch)?
            != self.vouched.as_flattened()
        {
            return Err(Violation::Cryptographic);
        }
        Ok((self.cipher, client, metadata.to_vec()))
    }

    pub fn ready(cipher: &mut Cipher, metadata: &[u8], out: &mut Vec<u8>) {
        cipher.seal_next(out, b"CurveZMQREADY---", &[metadata]);
    }
}
