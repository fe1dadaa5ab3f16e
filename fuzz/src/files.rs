//! What people type or keep: credentials, addresses, descriptors and keys, and a node's data directory.

use std::fs;
use std::path::PathBuf;

use farlane_cluster::Url;
use farlane_fabric::auth::{Access, Credential, Permit, Resource};
use farlane_fabric::{Address, Descriptor, Domain, Rights};
use farlane_lock::{Server, ServerOptions};
use farlane_mq::{Key, Keypair};
use farlane_store::{self as store, TargetOptions};

use crate::Target;
use crate::wire::{join, pieces};

/// Whatever is taken must read the same once it has been written out.
pub struct Texts;

fn survives<T: std::str::FromStr>(text: &str, show: impl Fn(&T) -> String) -> bool {
    let Ok(value) = text.parse() else { return false };
    let shown = show(&value);
    assert_eq!(shown.parse().ok().as_ref().map(show), Some(shown.clone()), "from {text:?}");
    true
}

impl Target for Texts {
    fn seeds(&self) -> Vec<Vec<u8>> {
        let mut owner = Credential::new().unwrap();
        let tenant = owner
            .issue("alice", &[Permit::new(Resource::Volume, "a*", Access::Read).unwrap()])
            .unwrap();
        owner.revoke("alice").unwrap();
        let region = Domain::new().unwrap().allocate(1, Rights::all()).unwrap();
        let texts = [
            &owner.to_text(),
            &tenant.to_text(),
            &region.descriptor().to_string(),
            &Keypair::generate().public.to_string(),
            "far://host:1,[::1]:2/a%20b?lane=tcp&auth=a/b&advertise=x:3&device=d",
            "far:///name?via=bridge&listen=10.0.0.1:0&insecure",
            "etcd://host,[::1]:2/main?tls&ca=a%20b&cert=c&key=d&user=e&password-file=f",
        ];
        texts.map(Into::into).into()
    }

    fn run(&mut self, input: &[u8]) -> bool {
        let text = &String::from_utf8_lossy(input);
        survives(text, Credential::to_text)
            | survives(text, Address::to_string)
            | survives(text, Url::to_string)
            | survives(text, Descriptor::to_string)
            | survives(text, Key::to_string)
    }
}

/// The pieces are a volume's identity and its fence, and the lock service's file.
pub struct DataDirectory(pub PathBuf);

const FILES: [&str; 3] = ["volumes/disk.json", "volumes/disk.fence", "locks/sessions.json"];

impl Target for DataDirectory {
    fn seeds(&self) -> Vec<Vec<u8>> {
        let id = "00112233445566778899aabbccddeeff";
        vec![join([
            format!(r#"{{"version":1,"id":"{id}","read_only":false}}"#),
            r#"{"version":1,"lock":"a","mark":"12"}"#.into(),
            format!(r#"{{"version":1,"epoch":2,"sessions":[{{"ticket":"{id}","lease_ms":500}}]}}"#),
        ])]
    }

    fn run(&mut self, input: &[u8]) -> bool {
        let _ = fs::remove_dir_all(&self.0);
        ["volumes", "locks"].iter().for_each(|it| fs::create_dir_all(self.0.join(it)).unwrap());
        let files: Vec<_> =
            FILES.iter().zip(pieces(input)).chain([(&"volumes/disk.raw", &b"data"[..])]).collect();
        files.iter().for_each(|(name, bytes)| fs::write(self.0.join(name), bytes).unwrap());

        let mut options = TargetOptions::default();
        options.data = Some(self.0.clone());
        let target = store::Target::start("far://127.0.0.1:0?insecure", &options).unwrap();
        let is_served = target.volumes()[0].problem.is_none();
        let has_locks = Server::start(self.0.join("locks"), &ServerOptions::default()).is_ok();
        drop(target);
        for (name, bytes) in files.into_iter().filter(|(name, _)| !has_locks || **name != FILES[2])
        {
            assert_eq!(fs::read(self.0.join(name)).unwrap(), bytes, "{name} was changed");
        }
        is_served && has_locks
    }
}
