//! TLS settings, and the rustls configurations built from their files.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::ConfigError;

/// TLS from the proxy to the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterTls {
    /// The system's roots are trusted when there is none.
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// The name to verify in place of each node's host.
    pub server_name: Option<String>,
}

impl ClusterTls {
    /// Reads the files anew, so a later call picks up rotated certificates. Errors name keys that
    /// begin with `section`.
    pub fn load(&self, section: &'static str) -> Result<Arc<ClientConfig>, ConfigError> {
        let file = |name, path| PemFile { section, name, path };
        let roots = match &self.ca_file {
            Some(path) => file("ca_file", path).roots()?,
            None => system_roots()?,
        };
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| ConfigError(format!("cluster.tls: {error}")))?
            .with_root_certificates(roots);
        let (Some(cert_file), Some(key_file)) = (&self.cert_file, &self.key_file) else {
            return Ok(Arc::new(builder.with_no_client_auth()));
        };
        let (chain, key) = (file("cert_file", cert_file), file("key_file", key_file));
        let config = builder.with_client_auth_cert(chain.certificates()?, key.private_key()?);
        config.map(Arc::new).map_err(|error| key.does_not_fit(&chain, error))
    }
}

/// TLS from clients to the proxy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientTls {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// Clients must present a certificate that one of these signed.
    pub ca_file: Option<PathBuf>,
}

impl ClientTls {
    /// Reads the files anew, so a later call picks up rotated certificates.
    pub fn load(&self) -> Result<Arc<ServerConfig>, ConfigError> {
        let file = |name, path| PemFile { section: "clients.tls.", name, path };
        let verifier = match &self.ca_file {
            Some(path) => {
                let authorities = file("ca_file", path);
                let roots = Arc::new(authorities.roots()?);
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots, provider()).build();
                verifier.map_err(|error| authorities.error(error))?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let (chain, key) = (file("cert_file", &self.cert_file), file("key_file", &self.key_file));
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| ConfigError(format!("clients.tls: {error}")))?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.certificates()?, key.private_key()?);
        config.map(Arc::new).map_err(|error| key.does_not_fit(&chain, error))
    }
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is far quicker to build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn system_roots() -> Result<RootCertStore, ConfigError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        let problem =
            "cluster.tls.ca_file: expected a file, as the system has no root certificates";
        return Err(ConfigError(problem.to_owned()));
    }
    Ok(roots)
}

/// A file, and the key that names it.
struct PemFile<'a> {
    /// What its key begins with.
    section: &'static str,
    name: &'static str,
    path: &'a Path,
}

impl PemFile<'_> {
    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
        CertificateDer::pem_file_iter(self.path)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) })
            .map_err(|error| self.unreadable(error, "certificates"))
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>, ConfigError> {
        PrivateKeyDer::from_pem_file(self.path)
            .map_err(|error| self.unreadable(error, "an unencrypted private key"))
    }

    fn roots(&self) -> Result<RootCertStore, ConfigError> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates()? {
            roots.add(certificate).map_err(|error| self.error(error))?;
        }
        Ok(roots)
    }

    /// The parser's own messages quote the file, which may be a private key.
    fn unreadable(&self, error: pem::Error, expected: &str) -> ConfigError {
        match error {
            pem::Error::Io(error) => self.error(error),
            _ => self.error(format_args!("expected {expected} in PEM format")),
        }
    }

    fn does_not_fit(&self, chain: &PemFile, error: rustls::Error) -> ConfigError {
        let chain = chain.path.display();
        self.error(format_args!("expected the key of the first certificate in {chain}: {error}"))
    }

    fn error(&self, problem: impl Display) -> ConfigError {
        let Self { section, name, path } = self;
        ConfigError(format!("{section}{name}: {}: {problem}", path.display()))
    }
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConnection, Connection, ServerConnection};

    use super::*;

    /// `proxy` and `other` are unrelated self-signed certificates for `localhost`.
    fn fixture(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("src/config/test_certificates").join(name)
    }

    fn server(ca_file: Option<&str>) -> ClientTls {
        ClientTls {
            cert_file: fixture("proxy.crt"),
            key_file: fixture("proxy.key"),
            ca_file: ca_file.map(fixture),
        }
    }

    fn client(trusts: &str, identity: Option<&str>) -> ClusterTls {
        ClusterTls {
            ca_file: Some(fixture(trusts)),
            cert_file: identity.map(|name| fixture(&format!("{name}.crt"))),
            key_file: identity.map(|name| fixture(&format!("{name}.key"))),
            server_name: None,
        }
    }

    fn handshake(client: ClusterTls, server: ClientTls) -> Result<(), rustls::Error> {
        let name = "localhost".try_into().unwrap();
        let mut sender =
            Connection::from(ClientConnection::new(client.load("cluster.tls.").unwrap(), name)?);
        let mut receiver = Connection::from(ServerConnection::new(server.load().unwrap())?);
        while sender.is_handshaking() || receiver.is_handshaking() {
            let mut wire = Vec::new();
            assert_ne!(sender.write_tls(&mut wire).unwrap(), 0);
            receiver.read_tls(&mut wire.as_slice()).unwrap();
            receiver.process_new_packets()?;
            std::mem::swap(&mut sender, &mut receiver);
        }
        Ok(())
    }

    #[test]
    fn a_server_is_trusted_only_through_the_ca_file() {
        assert_eq!(handshake(client("proxy.crt", None), server(None)), Ok(()));
        let untrusted = handshake(client("other.crt", None), server(None));
        assert!(matches!(untrusted, Err(rustls::Error::InvalidCertificate(_))));
    }

    #[test]
    fn a_ca_file_requires_client_certificates() {
        let attempt =
            |identity| handshake(client("proxy.crt", identity), server(Some("other.crt")));
        assert_eq!(attempt(Some("other")), Ok(()));
        assert_eq!(attempt(None), Err(rustls::Error::NoCertificatesPresented));
        assert!(matches!(attempt(Some("proxy")), Err(rustls::Error::InvalidCertificate(_))));
    }

    #[test]
    fn errors_name_the_key_and_the_file() {
        for (file, expected) in [
            ("missing.key", "No such file"),
            ("proxy.crt", "expected an unencrypted private key"),
            ("other.key", "expected the key of the first certificate"),
        ] {
            let tls = ClientTls { key_file: fixture(file), ..server(None) };
            let problem = tls.load().unwrap_err().to_string();
            assert!(problem.starts_with("clients.tls.key_file: "), "{problem}");
            assert!(problem.contains(&format!("{file}: {expected}")), "{problem}");
        }
        let problem = client("proxy.key", None).load("cluster.tls.").unwrap_err().to_string();
        assert!(problem.starts_with("cluster.tls.ca_file: "), "{problem}");
        assert!(problem.ends_with("proxy.key: expected certificates in PEM format"), "{problem}");
    }
}
