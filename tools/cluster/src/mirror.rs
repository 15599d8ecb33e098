//! A mirror as a company runs it: reached only through a proxy, with a certificate of the company's own authority.

use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use shardwright_hub_standin::StandIn;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::Cluster;
use crate::cluster::in_network;

pub struct PrivateMirror {
    pub hub: StandIn,
    /// The proxy's URL, and the authority's PEM file.
    pub proxy: String,
    pub authority: PathBuf,
}

impl PrivateMirror {
    /// Only the proxy knows this name.
    pub const ENDPOINT: &str = "https://mirror.test";

    pub fn start(cluster: &Cluster) -> Self {
        let folder = cluster.scratch_folder();
        let [authority, authority_key, certificate, key] =
            ["ca.pem", "ca.key", "tls.pem", "tls.key"].map(|name| folder.join(name));
        let issue = |certificate: &PathBuf, key: &PathBuf, flags: &str| {
            let (certificate, key) = (certificate.display(), key.display());
            cluster.run(&format!("openssl req -x509 -newkey rsa:2048 -nodes -out {certificate} -keyout {key} {flags}"));
        };
        issue(&authority, &authority_key, "-subj /CN=company");
        let signed = format!("-CA {} -CAkey {}", authority.display(), authority_key.display());
        let names = "-subj /CN=mirror -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:mirror.test";
        issue(&certificate, &key, &format!("{signed} {names}"));

        let (chain, key) =
            (vec![CertificateDer::from_pem_file(certificate).unwrap()], PrivateKeyDer::from_pem_file(key).unwrap());
        #[allow(deprecated, reason = "ring is the provider that the workspace builds")]
        let builder = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap();
        in_network(move || {
            let (hub, listener) = (StandIn::start().unwrap(), TcpListener::bind("10.200.0.1:0").unwrap());
            hub.act_as_simple_mirror();
            let (proxy, behind) = (format!("http://{}", listener.local_addr().unwrap()), hub.endpoint());
            thread::spawn(move || serve(listener, Arc::new(config).into(), behind.trim_start_matches("http://")));
            Self { hub, proxy, authority }
        })
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve(listener: TcpListener, tls: TlsAcceptor, hub: &str) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        tokio::spawn(tunnel(listener.accept().await?.0, tls.clone(), hub.to_owned()));
    }
}

async fn tunnel(mut client: TcpStream, tls: TlsAcceptor, hub: String) -> io::Result<()> {
    let mut request = Vec::new();
    while !request.ends_with(b"\r\n\r\n") {
        request.push(client.read_u8().await?);
    }
    if request.starts_with(b"CONNECT mirror.test:443 ") {
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        copy_bidirectional(&mut tls.accept(client).await?, &mut TcpStream::connect(hub).await?).await?;
    }
    Ok(())
}
