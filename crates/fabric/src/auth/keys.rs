//! A credential as rustls wants it.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};

use super::{Credential, Identity, Source};
use crate::{Error, Result};

/// Keeps a handshake that was meant for another protocol from passing for one of farlane's.
const PROTOCOL: &[u8] = b"farlane";

/// AES-128-GCM comes first, being the fastest.
fn provider() -> CryptoProvider {
    let mut provider = aws_lc_rs::default_provider();
    provider.cipher_suites.sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    // aws-lc uses vector AES only along with AVX-512. Without, ring's is twice as fast.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f") {
        provider.cipher_suites[0] = rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
    }
    provider
}

/// One reading of a credential, ready for TLS.
pub(crate) struct Keys {
    pub(super) credential: Credential,
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

impl Keys {
    pub(super) fn of(credential: Credential, source: &Source) -> Result<Arc<Self>> {
        let credential = Credential { issued: Vec::new(), authority_key: None, ..credential };
        let unfit =
            |error| Error::invalid(format!("cannot use the credential in {source}: {error}"));
        Self::new(credential).map(Arc::new).map_err(unfit)
    }

    /// Sessions are never resumed, so every connection shows its certificate anew.
    fn new(credential: Credential) -> Result<Self, Box<dyn std::error::Error>> {
        let mut roots = RootCertStore::empty();
        roots.add(credential.authority.clone())?;
        let (provider, roots) = (Arc::new(provider()), Arc::new(roots));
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
