//! A standalone server that also listens for TLS, with a certificate that nobody trusts.

use super::{Port, Server, run_program};

pub struct TlsServer {
    pub server: Server,
    pub url: String,
    /// The path of its PEM file.
    pub certificate: String,
    _held: (Port, tempfile::TempDir),
}

impl TlsServer {
    pub fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let [cert, key] = ["cert", "key"].map(|it| directory.path().join(it).display().to_string());
        let mut openssl = std::process::Command::new("openssl");
        openssl.args("req -x509 -nodes -newkey ed25519 -subj /CN=source".split(' '));
        openssl.args(["-addext", "subjectAltName=IP:127.0.0.1", "-out", &cert, "-keyout", &key]);
        run_program(openssl.args(["-addext", "basicConstraints=CA:FALSE"]), b"");
        let port = Port::reserve().unwrap();
        let listener = ["--tls-port", &port.number().to_string(), "--tls-auth-clients", "no"];
        let args = [listener, ["--tls-cert-file", &cert, "--tls-key-file", &key]].concat();
        let server = Server::start(&args).unwrap();
        let url = format!("rediss://{}", port.address());
        Self { server, url, certificate: cert, _held: (port, directory) }
    }
}
