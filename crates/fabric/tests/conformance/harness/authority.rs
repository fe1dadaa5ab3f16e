//! Credentials, in files of the case's directory.

use std::fs;

use farlane_fabric::auth::{Access, Credential, Permit, Resource};

pub struct Authority {
    credential: Credential,
    file: &'static str,
}

impl Authority {
    pub fn new(file: &'static str) -> Self {
        let authority = Self { credential: Credential::new().unwrap(), file };
        authority.save();
        authority
    }

    /// Writes a file that has the tenant's name.
    pub fn issue(&mut self, tenant: &str, resource: Resource, pattern: &str, access: Access) {
        let permit = Permit::new(resource, pattern, access).unwrap();
        fs::write(tenant, self.credential.issue(tenant, &[permit]).unwrap().to_text()).unwrap();
    }

    pub fn revoke(&mut self, tenant: &str) {
        self.credential.revoke(tenant).unwrap();
        self.save();
    }

    fn save(&self) {
        fs::write("next", self.credential.to_text()).unwrap();
        fs::rename("next", self.file).unwrap();
    }
}
