//! The credentials that this process has in force, kept up with their files.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};

use super::{Credential, Identity, Source};
use crate::error::During;
use crate::limits::RELOAD_WITHIN;
use crate::sys::{self, fork::Generation, lock, reactor::Flag};
use crate::{Address, Error, Peer, Result};

/// Keeps a handshake that was meant for another protocol from passing for one of farlane's.
const PROTOCOL: &[u8] = b"farlane";

/// One reading of a credential, ready for TLS.
pub(crate) struct Keys {
    credential: Credential,
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

impl Keys {
    fn read(source: &Source) -> Result<Arc<Self>> {
        let credential = Credential { issued: Vec::new(), authority_key: None, ..source.read()? };
        let unfit =
            |error| Error::invalid(format!("cannot use the credential in {source}: {error}"));
        Self::new(credential).map(Arc::new).map_err(unfit)
    }

    /// Sessions are never resumed, so every connection shows its certificate anew.
    fn new(credential: Credential) -> Result<Self, Box<dyn std::error::Error>> {
        let mut provider: CryptoProvider = aws_lc_rs::default_provider();
        provider
            .cipher_suites
            .sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        let mut roots = RootCertStore::empty();
        roots.add(credential.authority.clone())?;
        let (provider, roots) = (Arc::new(provider), Arc::new(roots));
        let chain = || vec![credential.identity.certificate.clone()];
        let key = || PrivatePkcs8KeyDer::from(credential.key.serialize_der()).into();

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(chain(), key())?;
        (client.resumption, client.enable_sni) = (Resumption::disabled(), false);
        client.alpn_protocols = vec![PROTOCOL.into()];

        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain(), key())?;
        (server.session_storage, server.send_tls13_tickets) =
            (Arc::new(NoServerSessionStorage {}), 0);
        server.alpn_protocols = vec![PROTOCOL.into()];
        Ok(Self { credential, client: client.into(), server: server.into() })
    }

    pub fn identity(&self) -> &Identity {
        &self.credential.identity
    }
}

/// What differs once a file has been changed or replaced. `None` if it is no regular file.
type Stamp = Option<(u64, u64, i64, i64)>;

fn stamp_of(source: &Source) -> Stamp {
    let file = source.path()?.metadata().ok().filter(|file| file.is_file())?;
    Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

/// The last good reading of one source.
pub(crate) struct Keyring {
    source: Source,
    keys: Mutex<Arc<Keys>>,
    /// Held while the file is read, so that an older reading never replaces a newer.
    stamp: Mutex<Stamp>,
    bell: Arc<Flag>,
}

/// All that a process has opened. They stay, since a pipe can be read only once.
struct Keyrings {
    generation: Generation,
    open: Mutex<Vec<Arc<Keyring>>>,
    /// Raised at every change and never lowered, so that each poller sees an edge.
    bell: Arc<Flag>,
}

static KEYRINGS: Mutex<Option<Arc<Keyrings>>> = Mutex::new(None);

impl Keyrings {
    fn existing() -> Option<Arc<Self>> {
        lock(&KEYRINGS).clone().filter(|it| it.generation.is_current())
    }

    fn get() -> Result<Arc<Self>> {
        let mut slot = lock(&KEYRINGS);
        if let Some(keyrings) = slot.clone().filter(|it| it.generation.is_current()) {
            return Ok(keyrings);
        }
        let (generation, bell) = (Generation::current(), Arc::new(Flag::new()?));
        let keyrings = Arc::new(Self { generation, open: Mutex::default(), bell });
        let watched = keyrings.clone();
        // Looking also sees a swapped link and a network file system, which inotify would miss.
        let watch = move || loop {
            std::thread::sleep(RELOAD_WITHIN);
            watched.all().iter().for_each(|keyring| keyring.refresh());
        };
        sys::spawn_quiet("farlane-auth", watch).during("start a thread")?;
        Ok(slot.insert(keyrings).clone())
    }

    fn all(&self) -> Vec<Arc<Keyring>> {
        lock(&self.open).clone()
    }
}

/// Reads every credential file that this process uses again, and ends the connections of peers
/// that are no longer admitted. One that is bad gives an error, and leaves the old one in force.
///
/// The same happens by itself within [`RELOAD_WITHIN`] of a file's changing.
pub fn reload() -> Result<()> {
    let keyrings = Keyrings::existing().map(|it| it.all()).unwrap_or_default();
    let results: Vec<_> = keyrings.iter().map(|keyring| keyring.read_again(true)).collect();
    results.into_iter().collect()
}

impl Keyring {
    /// The one that an address calls for, if any.
    pub fn for_address(address: &Address) -> Result<Option<Arc<Self>>> {
        if address.insecure {
            return match address.auth.as_deref() {
                None | Some("none") => Ok(None),
                Some(_) => Err(Error::invalid("insecure means no credential; drop it, or auth=")),
            };
        }
        Source::choose(address.auth.as_deref()).map(Self::open).transpose()
    }

    fn open(source: Source) -> Result<Arc<Self>> {
        let keyrings = Keyrings::get()?;
        let mut open = lock(&keyrings.open);
        if let Some(keyring) = open.iter().find(|keyring| keyring.source == source) {
            return Ok(keyring.clone());
        }
        let (stamp, keys) = (stamp_of(&source).into(), Keys::read(&source)?.into());
        let keyring = Arc::new(Self { source, keys, stamp, bell: keyrings.bell.clone() });
        open.push(keyring.clone());
        Ok(keyring)
    }

    /// The keys for a handshake, which thus never admits a peer that the file has revoked.
    pub fn fresh(self: &Arc<Self>) -> Pass {
        self.refresh();
        Pass { keyring: self.clone(), keys: self.keys() }
    }

    fn keys(&self) -> Arc<Keys> {
        lock(&self.keys).clone()
    }

    fn refresh(&self) {
        if let Err(error) = self.read_again(false) {
            tracing::warn!("the old credential stays in force: {error}");
        }
    }

    fn read_again(&self, always: bool) -> Result<()> {
        let (mut last, now) = (lock(&self.stamp), stamp_of(&self.source));
        let is_same = std::mem::replace(&mut *last, now) == now;
        let is_spent = now.is_none() && self.source.path().is_none_or(|path| path.exists());
        if is_spent || (is_same && !always) {
            return Ok(());
        }
        let keys = Keys::read(&self.source)?;
        *lock(&self.keys) = keys;
        self.bell.raise();
        tracing::info!("read the credential in {} again", self.source);
        Ok(())
    }
}

/// What a peer is admitted under: the keys of its handshake, and the keyring that may since have
/// changed.
pub(crate) struct Pass {
    keyring: Arc<Keyring>,
    pub keys: Arc<Keys>,
}

impl Pass {
    /// Whom a certificate names, if it is the authority's.
    pub fn identify(&self, certificate: CertificateDer<'static>) -> Option<Identity> {
        Identity::of(certificate).filter(|it| self.keys.credential.vouches_for(&it.certificate))
    }

    /// Refuses a peer that the credential now in force does not admit.
    pub fn check(&self, peer: &Peer) -> Result<()> {
        let now = &self.keyring.keys().credential;
        let text = match peer.credentials.iter().find(|it| now.is_revoked(it.id())) {
            Some(identity) => format!("the {identity} is revoked; its holder needs a new one"),
            None if now.authority == self.keys.credential.authority => return Ok(()),
            None => "the credential was replaced by another authority's; both ends need it".into(),
        };
        Err(Error::Refused(text.into()))
    }

    /// Has an edge whenever any check may have come to fail.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.keyring.bell.as_fd()
    }
}
