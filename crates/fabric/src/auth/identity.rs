//! What a certificate says of its holder.
//!
//! Each claim is a URI among its alternative names: `farlane:all`, `farlane:tenant/NAME`, or
//! `farlane:RESOURCE/ro|rw/PATTERN`. One that is not understood allows nothing.

use std::cmp::Reverse;
use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use rustls::pki_types::CertificateDer;
use serde::Serialize;

use crate::address::check_name;
use crate::{Error, Result};

pub(super) const ALL: &str = "farlane:all";

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'?').add(b'#');

/// A kind of thing that has names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Resource {
    /// A node's volumes.
    Volume,
    /// What programs publish or listen on.
    Region,
    /// The names under which the holder may itself answer on the network.
    Serve,
    /// A node's locks. To read one is to take it shared.
    Lock,
}

impl Resource {
    const ALL: [Self; 4] = [Self::Volume, Self::Region, Self::Serve, Self::Lock];

    fn name(self) -> &'static str {
        match self {
            Self::Volume => "volume",
            Self::Region => "region",
            Self::Serve => "serve",
            Self::Lock => "lock",
        }
    }
}

/// How far something may be used, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// Not at all.
    None,
    /// In ways that change nothing.
    Read,
    /// In every way.
    Write,
}

/// Lets a tenant use the things of one name, or of all names that start alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Permit {
    /// What kind of thing.
    pub resource: Resource,
    /// A name, or the start of names and then `*`.
    pub pattern: String,
    /// How far.
    pub access: Access,
}

impl Permit {
    /// Checks the pattern.
    pub fn new(resource: Resource, pattern: &str, access: Access) -> Result<Self> {
        check_name(pattern).map_err(Error::invalid)?;
        if pattern.is_empty() || pattern.strip_suffix('*').unwrap_or(pattern).contains('*') {
            return Err(Error::invalid(format!(
                "{pattern:?} is no pattern; write a name, or the start of one and then a single *"
            )));
        }
        if access == Access::None {
            return Err(Error::invalid("a permit cannot take access away; leave the name out"));
        }
        Ok(Self { resource, pattern: pattern.into(), access })
    }

    fn covers(&self, resource: Resource, name: &str) -> bool {
        let pattern = &self.pattern;
        self.resource == resource
            && pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
    }

    fn closeness(&self) -> usize {
        self.pattern.strip_suffix('*').map_or(usize::MAX, str::len)
    }

    pub(super) fn claim(&self) -> String {
        let access = if self.access == Access::Write { "rw" } else { "ro" };
        let pattern = utf8_percent_encode(&self.pattern, ESCAPED);
        format!("farlane:{}/{access}/{pattern}", self.resource.name())
    }

    fn from_claim(claim: &str) -> Option<Self> {
        let (resource, rest) = claim.strip_prefix("farlane:")?.split_once('/')?;
        let resource = Resource::ALL.into_iter().find(|it| it.name() == resource)?;
        let (access, pattern) = match rest.split_once('/')? {
            ("ro", pattern) => (Access::Read, pattern),
            ("rw", pattern) => (Access::Write, pattern),
            _ => return None,
        };
        Self::new(resource, &percent_decode_str(pattern).decode_utf8().ok()?, access).ok()
    }
}

impl fmt::Display for Permit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let limit = if self.access == Access::Read { " read-only" } else { "" };
        write!(f, "{} {}{limit}", self.resource.name(), self.pattern)
    }
}

/// The part of a credential that its holder shows to peers. It is no secret.
#[derive(Clone, PartialEq, Eq, Serialize)]
pub struct Identity {
    id: String,
    tenant: Option<String>,
    permits: Vec<Permit>,
    #[serde(skip)]
    pub(crate) certificate: CertificateDer<'static>,
}

impl Identity {
    /// Reads a certificate, without asking who signed it.
    pub(super) fn of(certificate: CertificateDer<'static>) -> Option<Self> {
        let parsed = webpki::EndEntityCert::try_from(&certificate).ok()?;
        let tenant = parsed.valid_uri_names().find_map(|it| it.strip_prefix("farlane:tenant/"));
        match tenant {
            Some(tenant) => check_tenant(tenant).ok()?,
            None => _ = parsed.valid_uri_names().find(|&claim| claim == ALL)?,
        }
        let (id, tenant) = (hex::encode(parsed.serial()), tenant.map(String::from));
        let permits = parsed.valid_uri_names().filter_map(Permit::from_claim).collect();
        Some(Self { id, tenant, permits, certificate })
    }

    /// Tells it from every other credential, even one of the same tenant.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whom it names. One that names nobody may use everything.
    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    /// What its tenant may use.
    pub fn permits(&self) -> &[Permit] {
        &self.permits
    }

    /// How far it may use the thing of this name: the permit that names it most closely decides,
    /// and of two alike, the narrower.
    pub fn access(&self, resource: Resource, name: &str) -> Access {
        let covering = self.permits.iter().filter(|permit| permit.covers(resource, name));
        let closest = covering.max_by_key(|it| (it.closeness(), Reverse(it.access)));
        self.tenant.as_ref().map_or(Access::Write, |_| closest.map_or(Access::None, |it| it.access))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "credential {}", self.id)?;
        self.tenant.iter().try_for_each(|tenant| write!(f, " of tenant {tenant}"))
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Identity({self})")
    }
}

/// A tenant's name goes into certificates, file names, logs and metrics as it stands.
pub(super) fn check_tenant(name: &str) -> Result<()> {
    let fits = |c: char| c.is_ascii_alphanumeric() || "-_.@".contains(c);
    if name.len() > 64 || !name.starts_with(char::is_alphanumeric) || !name.chars().all(fits) {
        return Err(Error::invalid(format!(
            "{name:?} cannot name a tenant; start with a letter or a digit, and use at most 64 of \
             A-Z, a-z, 0-9 and -_.@"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_name_survives_as_a_claim_and_covers_no_other(name in "[^/*\\p{Cc}]{1,40}") {
            let permit = Permit::new(Resource::Volume, &name, Access::Read).unwrap();
            prop_assert!(permit.claim().is_ascii());
            prop_assert_eq!(Permit::from_claim(&permit.claim()), Some(permit.clone()));
            prop_assert!(permit.covers(Resource::Volume, &name));
            prop_assert!(!permit.covers(Resource::Volume, &(name.clone() + "x")));
            prop_assert!(!permit.covers(Resource::Region, &name));
        }
    }

    #[test]
    fn the_closest_permit_decides() {
        use Access::{Read, Write};
        let permits =
            [("*", Write), ("m*", Read), ("my*", Write), ("my", Read), ("x", Read), ("x", Write)]
                .map(|(pattern, access)| Permit::new(Resource::Volume, pattern, access).unwrap());
        let alice = crate::auth::Credential::new().unwrap().issue("alice", &permits).unwrap();
        let access = |name| alice.identity().access(Resource::Volume, name);
        assert_eq!(
            ["a", "models", "my-1", "my", "x"].map(access),
            [Write, Read, Write, Read, Read]
        );
    }

    #[test]
    fn a_later_versions_claim_allows_nothing() {
        for claim in ["farlane:queue/rw/*", "farlane:volume/append/*", "other:volume/rw/*"] {
            assert_eq!(Permit::from_claim(claim), None);
        }
    }
}
