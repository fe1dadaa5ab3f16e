//! Endpoints, as ZeroMQ writes them.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use farlane_fabric::Address;

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    /// `tcp://[SOURCE;]HOST:PORT`
    Tcp {
        place: Place,
        source: Option<Place>,
    },
    /// `ipc://PATH`, `ipc://@ABSTRACT` or `ipc://*`
    Ipc(Box<str>),
    Inproc(Arc<str>),
    Far(Box<Address>),
}

/// A host name, an address, an interface or `*`; and a port, which is 0 for `*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub host: String,
    pub port: u16,
}

impl Place {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (host, port) = text.rsplit_once(':').ok_or("write tcp://HOST:PORT")?;
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let fits = |c: char| c.is_ascii_alphanumeric() || ".-_:%".contains(c);
        if host != "*" && !((1..=255).contains(&host.len()) && host.chars().all(fits)) {
            return Err("the host is no name, address or *");
        }
        // libzmq reads only the digits, and settings files have come to rely on that.
        let port = port.trim_end().trim_end_matches('/');
        let port = if port == "*" { Ok(0) } else { port.parse() };
        Ok(Self {
            host: host.into(),
            port: port.or(Err("the port is no number up to 65535, nor *"))?,
        })
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |problem: &str| Error::invalid(format!("bad endpoint {text:?}: {problem}"));
        let (scheme, rest) = text
            .split_once("://")
            .filter(|(scheme, rest)| !scheme.is_empty() && !rest.is_empty())
            .ok_or_else(|| {
                bad("write tcp://HOST:PORT, ipc://PATH, inproc://NAME or far:///NAME")
            })?;
        match scheme {
            "tcp" => {
                let (source, place) =
                    rest.split_once(';').map_or((None, rest), |it| (Some(it.0), it.1));
                let source = source.map(Place::parse).transpose().map_err(bad)?;
                Ok(Self::Tcp { place: Place::parse(place).map_err(bad)?, source })
            }
            "ipc" if rest == "@" => Err(bad("an abstract socket needs a name")),
            "ipc" => Ok(Self::Ipc(rest.into())),
            "inproc" => Ok(Self::Inproc(text.into())),
            "far" => Ok(Self::Far(Box::new(text.parse()?))),
            _ => Err(Error::NoTransport(scheme.into())),
        }
    }
}

impl Endpoint {
    /// Whether it leaves the choice of a port or a path to the bind.
    pub fn is_wild(&self) -> bool {
        match self {
            Self::Tcp { place, .. } => place.port == 0,
            Self::Ipc(path) => &**path == "*",
            Self::Inproc(_) => false,
            Self::Far(address) => address.host().is_some_and(|(_, port)| port == 0),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tcp_has_a_place_and_perhaps_a_source() {
        let place = |host: &str, port| Place { host: host.into(), port };
        let expected = Endpoint::Tcp { place: place("::1", 80), source: Some(place("eth0", 0)) };
        assert_eq!("tcp://eth0:*;[::1]:80".parse(), Ok(expected));
    }

    #[test]
    fn a_bad_endpoint_names_its_fault() {
        for (text, fault) in [
            ("localhost:5555", "write tcp://HOST:PORT, ipc"),
            ("tcp://", "write tcp://HOST:PORT, ipc"),
            ("tcp://localhost", "write tcp://HOST:PORT"),
            ("tcp://localhost:http", "the port"),
            ("tcp://a b:1", "the host"),
            ("pgm://eth0;239.0.0.1:5555", "no transport"),
            ("far://::1/x", "brackets"),
        ] {
            let error = text.parse::<Endpoint>().unwrap_err().to_string();
            assert!(error.contains(fault), "{error}");
        }
    }
}
