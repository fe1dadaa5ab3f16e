//! `etcd://HOST[:PORT],…/NAME?OPTION&…`

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use farlane_fabric::Address;
use percent_encoding::percent_decode_str;

use crate::Error;

const PORT: u16 = 2379;
const MAX_NAME: usize = 64;

/// Where a cluster's etcd is, how to be admitted to it, and the cluster's name there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Url {
    /// Each is `HOST:PORT`.
    pub(crate) members: Vec<String>,
    pub(crate) name: String,
    pub(crate) tls: bool,
    pub(crate) authority: Option<PathBuf>,
    pub(crate) certificate: Option<PathBuf>,
    pub(crate) key: Option<PathBuf>,
    pub(crate) user: Option<String>,
    pub(crate) password_file: Option<PathBuf>,
}

impl Url {
    /// The files that it names.
    pub fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.authority, &mut self.certificate, &mut self.key, &mut self.password_file]
            .into_iter()
            .flatten()
    }

    fn parse(text: &str) -> Result<Self, String> {
        let rest = text
            .strip_prefix("etcd://")
            .ok_or("write etcd://HOST:PORT,…/NAME, with ?tls for TLS")?;
        let (place, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, name) = place
            .trim_end_matches('/')
            .split_once('/')
            .ok_or("end it in /NAME, for the cluster")?;
        if name.len() > MAX_NAME
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        {
            return Err(format!(
                "a cluster's name has at most {MAX_NAME} of A-Z, a-z, 0-9 and -_."
            ));
        }
        let members = hosts.split(',').map(str::trim).map(member).collect::<Result<_, _>>()?;
        let mut url = Self { members, name: name.into(), ..Self::default() };
        for option in options.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            let value = percent_decode_str(value)
                .decode_utf8()
                .map_err(|_| format!("{name} is not UTF-8"))?;
            match (name, &*value) {
                ("tls", "") => url.tls = true,
                ("ca", path) if !path.is_empty() => url.authority = Some(path.into()),
                ("cert", path) if !path.is_empty() => url.certificate = Some(path.into()),
                ("key", path) if !path.is_empty() => url.key = Some(path.into()),
                ("user", user) if !user.is_empty() => url.user = Some(user.into()),
                ("password-file", path) if !path.is_empty() => {
                    url.password_file = Some(path.into())
                }
                _ => {
                    return Err(format!(
                        "{name:?} is no option; use tls, ca=, cert=, key=, user= and password-file="
                    ));
                }
            }
        }
        if url.certificate.is_some() != url.key.is_some() {
            return Err("cert= and key= go together".into());
        } else if url.password_file.is_some() && url.user.is_none() {
            return Err("password-file= takes a user= too".into());
        }
        url.tls |= url.authority.is_some() || url.certificate.is_some();
        Ok(url)
    }
}

fn member(text: &str) -> Result<String, String> {
    let has_port = text.rsplit(']').next().is_some_and(|tail| tail.contains(':'));
    let member = if has_port { text.into() } else { format!("{text}:{PORT}") };
    match format!("far://{member}").parse::<Address>() {
        Ok(_) => Ok(member),
        Err(_) if text.contains('@') => {
            Err("a password would show in process listings; use user= and password-file=".into())
        }
        Err(_) => Err(format!("{text:?} is not HOST[:PORT], such as 127.0.0.1:{PORT}")),
    }
}

impl FromStr for Url {
    type Err = Error;

    /// An error does not quote it, since it may hold a password by mistake.
    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text.trim())
            .map_err(|problem| Error::Failed(format!("bad address of a cluster: {problem}")))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "etcd://{}/{}", self.members.join(","), self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_as_people_type_it() {
        let url: Url = " etcd://a, [::1],b:1/main/?ca=my%20ca.pem ".parse().unwrap();
        assert_eq!(url.to_string(), "etcd://a:2379,[::1]:2379,b:1/main");
        assert!(url.tls && url.authority == Some("my ca.pem".into()));
    }

    #[test]
    fn a_name_has_a_limit() {
        let named = |len| format!("etcd://a/{}", "n".repeat(len)).parse::<Url>();
        assert_eq!(named(MAX_NAME).unwrap().name.len(), MAX_NAME);
        assert!(named(MAX_NAME + 1).unwrap_err().to_string().contains("at most 64"));
    }

    #[test]
    fn a_mistake_is_named_and_a_password_is_not() {
        for (text, words) in [
            ("http://a/main", "etcd://"),
            ("etcd://a:2379", "/NAME"),
            ("etcd://a/one/two", "name has"),
            ("etcd://a,/main", "HOST[:PORT]"),
            ("etcd://root:hunter2@a/main", "password-file="),
            ("etcd://a/main?password=hunter2", "no option"),
            ("etcd://a/main?cert=x", "together"),
        ] {
            let error = text.parse::<Url>().unwrap_err().to_string();
            assert!(error.contains(words) && !error.contains("hunter2"), "{error}");
        }
    }
}
