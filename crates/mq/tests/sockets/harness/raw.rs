//! A peer that writes ZMTP by hand, and so can write anything.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use super::PATIENCE;

pub struct Raw(pub TcpStream);

impl Raw {
    pub fn connect(endpoint: &str) -> Self {
        let stream = TcpStream::connect(endpoint.trim_start_matches("tcp://")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    /// A listener whose backlog is full, so that further attempts go unanswered; its endpoint; and
    /// the peer that fills it.
    pub fn full_listener() -> (TcpListener, String, Self) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::listen(&listener, 0).unwrap();
        let endpoint = format!("tcp://{}", listener.local_addr().unwrap());
        let first = Self::connect(&endpoint);
        (listener, endpoint, first)
    }

    /// That of ZMTP 3.`minor` under NULL.
    pub fn greeting(minor: u8) -> Vec<u8> {
        [&b"\xff\0\0\0\0\0\0\0\0\x7f\x03"[..], &[minor], b"NULL", &[0; 48]].concat()
    }

    /// Connects and shakes hands under NULL, as a socket of this kind that speaks ZMTP 3.`minor`.
    pub fn open(endpoint: &str, kind: &str, minor: u8) -> Self {
        let (mut raw, mut greeting) = (Self::connect(endpoint), Self::greeting(minor));
        raw.write(&greeting);
        raw.frame(
            4,
            &[b"\x05READY\x0bSocket-Type\0\0\0", &[kind.len() as u8][..], kind.as_bytes()].concat(),
        );
        raw.0.read_exact(&mut greeting).unwrap();
        let (_, ready) = raw.next_frame();
        assert!(ready.starts_with(b"\x05READY") && !ready.windows(7).any(|it| it == b"Farlane"));
        raw
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    pub fn frame(&mut self, flags: u8, body: &[u8]) {
        self.write(&[&Self::header(flags, body.len() as u64), body].concat());
    }

    pub fn header(flags: u8, len: u64) -> Vec<u8> {
        [&[flags | 2][..], &len.to_be_bytes()].concat()
    }

    /// Its flags and its body, which must be short.
    pub fn next_frame(&mut self) -> (u8, Vec<u8>) {
        let mut header = [0; 2];
        self.0.read_exact(&mut header).unwrap();
        let mut body = vec![0; header[1].into()];
        self.0.read_exact(&mut body).unwrap();
        (header[0], body)
    }

    /// Waits until the other end hangs up.
    pub fn await_end(&mut self) {
        let ended = self.0.read_to_end(&mut Vec::new());
        assert!(
            ended.err().is_none_or(|error| error.kind() == std::io::ErrorKind::ConnectionReset)
        );
    }
}
