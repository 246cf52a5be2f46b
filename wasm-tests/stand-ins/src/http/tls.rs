use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::{ServerConfig, crypto::ring, pki_types::PrivatePkcs8KeyDer};

use super::Error;

/// A server certificate, and the temporary CA that signed it.
#[derive(Clone)]
pub struct TlsIdentity {
    pub authority_pem: String,
    pub(super) acceptor: TlsAcceptor,
}

impl TlsIdentity {
    pub fn new(name: &str) -> Result<Self, Error> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, "stand-in authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let certificate = CertificateParams::new([name.into()])?.signed_by(&key, &authority)?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        #[expect(
            deprecated,
            reason = "a loopback stand-in needs no post-quantum key exchange"
        )]
        let builder = ServerConfig::builder_with_provider(ring::default_provider().into());
        let mut config = builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], key.into())?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self {
            authority_pem: authority.pem(),
            acceptor: Arc::new(config).into(),
        })
    }
}
