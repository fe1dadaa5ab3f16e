//! A client's side of SOCKS5 (RFC 1928), with no authentication.

use std::net::IpAddr;

use rustix::io::Errno;

use super::put_short;

const VERSION: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const CONNECT: u8 = 1;
const GRANTED: u8 = 0;

const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

pub(crate) const HELLO: [u8; 3] = [VERSION, 1, NO_AUTHENTICATION];

/// The length of the proxy's answer to that, after which it takes a request.
pub(crate) const CHOICE: usize = 2;

/// Asks for a connection. A name is left for the proxy to look up.
pub(crate) fn request(host: &str, port: u16) -> Vec<u8> {
    let mut bytes = vec![VERSION, CONNECT, 0];
    match host.parse() {
        Ok(IpAddr::V4(ip)) => bytes.extend([IPV4].into_iter().chain(ip.octets())),
        Ok(IpAddr::V6(ip)) => bytes.extend([IPV6].into_iter().chain(ip.octets())),
        Err(_) => {
            bytes.push(NAME);
            put_short(&mut bytes, host.as_bytes());
        }
    }
    bytes.extend(port.to_be_bytes());
    bytes
}

/// How many more bytes are certain to be the proxy's own, after all that it has sent so far. At 0 the
/// rest are the peer's.
pub(crate) fn missing(heard: &[u8]) -> Result<usize, Errno> {
    let Some((choice, reply)) = heard.split_at_checked(CHOICE) else {
        return Ok(CHOICE - heard.len());
    };
    let len = match (choice, reply) {
        ([VERSION, NO_AUTHENTICATION], [VERSION, GRANTED, _, kind, first, ..]) => match *kind {
            IPV4 => 10,
            IPV6 => 22,
            NAME => 7 + usize::from(*first),
            _ => return Err(Errno::PROTO),
        },
        ([VERSION, NO_AUTHENTICATION], [VERSION, 1..=255, ..]) => return Err(Errno::CONNREFUSED),
        ([VERSION, NO_AUTHENTICATION], [] | [VERSION, ..]) => 5,
        ([VERSION, 1..=255], _) => return Err(Errno::ACCESS),
        _ => return Err(Errno::PROTO),
    };
    Ok(len - reply.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_is_read_to_its_end_and_no_further() {
        for address in [&[IPV4, 0, 0, 0, 0][..], &[NAME, 0], &[NAME, 2, b'a', b'b'], &[IPV6; 17]] {
            let said = [&[5, 0, 5, 0, 0], address, &[0, 80]].concat();
            for len in 0..said.len() {
                assert!((1..=said.len() - len).contains(&missing(&said[..len]).unwrap()));
            }
            assert_eq!(missing(&said), Ok(0));
        }
    }

    #[test]
    fn a_refusal_and_a_stranger_are_told_apart() {
        assert_eq!(missing(&[5, 0xff]), Err(Errno::ACCESS));
        assert_eq!(missing(&[5, 0, 5, 5]), Err(Errno::CONNREFUSED));
        assert_eq!(missing(b"HT"), Err(Errno::PROTO));
        assert_eq!(missing(&[5, 0, 5, 0, 0, 9, 0]), Err(Errno::PROTO));
    }
}
