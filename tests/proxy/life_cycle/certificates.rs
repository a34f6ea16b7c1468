//! Throwaway certificates, made by the `openssl` program, and a client that speaks TLS.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process;

use rustls::{ClientConnection, StreamOwned};
use slotmux::config::ClusterTls;
use socket2::Socket;
use tempfile::TempDir;

use crate::support::*;

/// The only name in a server's certificate, unless a test asks for another.
pub const NAME: &str = "cache.test";

pub struct Authority {
    directory: TempDir,
}

pub struct Identity {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

impl Authority {
    pub fn new() -> Self {
        let authority = Self { directory: tempfile::tempdir().unwrap() };
        let subject = format!("/CN=authority {}", fastrand::u64(..));
        authority.create("ca", &["-subj", &subject]);
        authority
    }

    pub fn ca_file(&self) -> PathBuf {
        self.directory.path().join("ca.crt")
    }

    /// A certificate for [`NAME`], good for a server and for a client.
    pub fn issue(&self) -> Identity {
        self.issue_for(&format!("DNS:{NAME}"))
    }

    pub fn issue_for(&self, alternative_name: &str) -> Identity {
        let names = format!("subjectAltName={alternative_name}");
        let signer = ["-CA", "ca.crt", "-CAkey", "ca.key", "-subj", "/CN=leaf"];
        let extensions = ["-addext", &names, "-addext", "basicConstraints=CA:FALSE"];
        self.create(&fastrand::u64(..).to_string(), &[&signer[..], &extensions].concat())
    }

    /// A client that trusts this authority. The handshake happens with its first command.
    pub fn connect(&self, address: SocketAddr, identity: Option<&Identity>) -> Client {
        self.secure(TcpStream::connect(address).unwrap().into(), identity)
    }

    pub fn secure(&self, socket: Socket, identity: Option<&Identity>) -> Client {
        let tls = ClusterTls {
            ca_file: Some(self.ca_file()),
            cert_file: identity.map(|identity| identity.cert_file.clone()),
            key_file: identity.map(|identity| identity.key_file.clone()),
            server_name: None,
        };
        let session =
            ClientConnection::new(tls.load("").unwrap(), NAME.try_into().unwrap()).unwrap();
        Client::over(socket, |socket| StreamOwned::new(session, socket))
    }

    fn create(&self, name: &str, args: &[&str]) -> Identity {
        let file = |extension| self.directory.path().join(name).with_extension(extension);
        let (cert_file, key_file) = (file("crt"), file("key"));
        let mut openssl = process::Command::new("openssl");
        openssl.current_dir(&self.directory).args(["req", "-x509", "-nodes", "-days", "2"]);
        openssl.args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]).args(args);
        run_program(openssl.arg("-out").arg(&cert_file).arg("-keyout").arg(&key_file), b"");
        Identity { cert_file, key_file }
    }
}

impl Identity {
    /// The two keys of a `tls` section.
    pub fn yaml(&self) -> String {
        format!("cert_file: {:?}, key_file: {:?}", self.cert_file, self.key_file)
    }

    pub fn overwrite_with(&self, other: &Self) {
        overwrite(&self.cert_file, &other.cert_file);
        overwrite(&self.key_file, &other.key_file);
    }
}

pub fn overwrite(file: &Path, source: &Path) {
    fs::copy(source, file).unwrap();
}
