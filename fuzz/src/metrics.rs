//! The HTTP of a node's metrics port. It is the command's own, so its file is built in here.

#[path = "../../crates/farlane/src/bin/farlane/serve/metrics/http.rs"]
mod http;

use std::net::{SocketAddr, TcpListener};

use http::Response;

use crate::Target;
use crate::wire::{converse, dial};

/// The input is all that a client sends.
pub struct Port(SocketAddr);

impl Port {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let answer = |path: &str| match path {
            "/metrics" => Response::plain(http::OK, "up 1\n"),
            "/health" => Response::plain(http::UNAVAILABLE, "stopping\n"),
            _ => Response::plain(http::NOT_FOUND, ""),
        };
        std::thread::spawn(move || http::serve(&listener, answer));
        Self(address)
    }
}

impl Target for Port {
    fn seeds(&self) -> Vec<Vec<u8>> {
        ["GET /metrics?a=b HTTP/1.1\r\nHost: a\r\n\r\n", "HEAD /health HTTP/1.0\n\n"]
            .map(Into::into)
            .into()
    }

    fn run(&mut self, input: &[u8]) -> bool {
        let answer = converse(dial(self.0), input);
        assert!(answer.is_empty() || answer.starts_with(b"HTTP/1.1 "));
        !answer.is_empty() && !answer.starts_with(b"HTTP/1.1 4")
    }
}
