//! What a connection's peer can reach.

use std::sync::Arc;

use crate::region::{Grant, Issuer};
use crate::{Domain, Error, RemoteKey, Result, Rights};

const CHANGING: Rights = Rights::REMOTE_WRITE.union(Rights::REMOTE_ATOMIC);

pub(crate) struct Scope {
    /// The domain that the program connected or listened in.
    home: Domain,
    /// A tenant has keys of this domain instead, and only the one that is published of `home`'s.
    tenant: Option<Domain>,
    published: Option<RemoteKey>,
    pub read_only: bool,
}

impl Scope {
    pub fn whole(home: &Domain) -> Self {
        Self { home: home.clone(), tenant: None, published: None, read_only: false }
    }

    pub fn of_tenant(
        home: &Domain,
        tenant: Domain,
        published: Option<RemoteKey>,
        read_only: bool,
    ) -> Self {
        Self { home: home.clone(), tenant: Some(tenant), published, read_only }
    }

    fn domain_of(&self, key: RemoteKey) -> &Domain {
        self.tenant.as_ref().filter(|_| self.published != Some(key)).unwrap_or(&self.home)
    }

    pub(super) fn find(&self, key: RemoteKey) -> Option<Arc<Grant>> {
        self.domain_of(key).find(key)
    }

    pub(super) fn explain_missing(&self, key: RemoteKey, issuer: Issuer) -> Error {
        self.domain_of(key).explain_missing(issuer)
    }

    /// Whether the program may use a local key of this issuer here.
    #[inline]
    pub(super) fn takes_local(&self, issuer: Issuer) -> bool {
        issuer == self.home.issuer() || self.tenant.as_ref().is_some_and(|it| issuer == it.issuer())
    }

    /// What is left for this peer of a key's rights.
    #[inline]
    pub(super) fn narrow(&self, rights: Rights) -> Rights {
        if self.read_only { rights - CHANGING } else { rights }
    }

    /// Refuses a right that this peer has under no key.
    #[inline]
    pub(super) fn require(&self, right: Rights) -> Result<()> {
        if self.narrow(right) == right { Ok(()) } else { Err(Error::read_only()) }
    }
}

/// Says why a peer that may only read was denied a change, where the region is not to blame.
#[cold]
pub(super) fn explain_to_reader(error: Error) -> Error {
    match error {
        Error::Denied(rights) if rights.intersects(CHANGING) => Error::read_only(),
        error => error,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Import;
    use crate::auth::{Access, Credential, Permit, Resource};
    use crate::region::Route;

    #[test]
    fn the_owner_refuses_a_reader_that_skips_its_own_checks() {
        let (directory, mut owner) = (tempfile::tempdir().unwrap(), Credential::new().unwrap());
        let reader =
            owner.issue("alice", &[Permit::new(Resource::Region, "*", Access::Read).unwrap()]);
        let [owner, reader] = [owner, reader.unwrap()].map(|credential| {
            let path = directory.path().join(credential.identity().id());
            std::fs::write(&path, credential.to_text()).unwrap();
            format!("?lane=tcp&auth={}", path.display())
        });
        let domain = Domain::new().unwrap();
        let region = domain.register(vec![7; 8], Rights::all()).unwrap();
        let published = domain.publish(&format!("far://127.0.0.1:0/{owner}"), &region).unwrap();
        let address = format!("{}{reader}", published.address());
        let mut remote = domain.open(&address, Duration::from_secs(30)).unwrap();
        let connection = remote.parts().0;
        let serial = connection.endpoint.id.serial;
        let forged = Import::new(region.descriptor(), serial, Route::Served(None), false);

        assert!(matches!(connection.write(&forged, 0, &[1; 8]), Err(Error::Refused(_))));
        assert!(matches!(connection.fetch_add(&forged, 0, 1), Err(Error::Refused(_))));
        let mut bytes = [0; 8];
        connection.read(&forged, 0, &mut bytes).unwrap();
        assert_eq!(bytes, [7; 8]);
    }
}
