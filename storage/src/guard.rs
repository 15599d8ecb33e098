//! A proxy on the loopback address, through which the operator makes every request for a tenant.
//!
//! A tenant's server chooses where redirects and token requests lead, and how long its answers are. The OCI client has
//! no hook for either, so the checks are made here, on the addresses that names really resolve to.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::task::{JoinHandle, JoinSet};

use crate::error::{Error, ErrorKind, Result};

/// All answers together. The clients hold a listing or a manifest in memory.
pub const MAX_BYTES: u64 = 16 << 20;
const MAX_HEAD_BYTES: u64 = 64 << 10;
/// Only a connection's first request is rewritten, so it must be the only one.
const CLOSE: &str = "connection: close\r\n";

/// It stops when it is dropped.
pub struct Guard {
    pub url: String,
    rules: Arc<Rules>,
    task: JoinHandle<()>,
}

struct Rules {
    is_forbidden: fn(IpAddr) -> bool,
    /// The operator's own proxy.
    upstream: Matcher,
    received: AtomicU64,
    failure: Mutex<Option<Error>>,
}

/// Where clouds hand out a machine's or a pod's identity.
fn is_metadata_address(address: IpAddr) -> bool {
    const ALIBABA: Ipv4Addr = Ipv4Addr::new(100, 100, 100, 200);
    const AZURE: Ipv4Addr = Ipv4Addr::new(168, 63, 129, 16);
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_link_local() || [ALIBABA, AZURE].contains(&address),
        IpAddr::V6(address) => match address.segments() {
            // Those of AWS and of Google.
            [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..] => true,
            // NAT64 leads to the IPv4 address in the last 32 bits.
            [0x64, 0xff9b, ..] => is_metadata_address(Ipv4Addr::from_bits(address.to_bits() as u32).into()),
            _ => address.is_unicast_link_local(),
        },
    }
}

impl Guard {
    pub async fn start() -> Result<Self> {
        let started = Self::with(is_metadata_address, Matcher::from_env()).await;
        started.map_err(|cause| ErrorKind::Unreachable.because(format!("cannot listen on loopback: {cause}")))
    }

    async fn with(is_forbidden: fn(IpAddr) -> bool, upstream: Matcher) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", listener.local_addr()?);
        let rules = Arc::new(Rules { is_forbidden, upstream, received: 0.into(), failure: None.into() });
        let shared = rules.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(shared.clone().serve(client));
            }
        });
        Ok(Self { url, rules, task })
    }

    /// A client sees only that its connection closed. This gives the reason, if it was the guard that closed it.
    pub fn explain(&self, error: Error) -> Error {
        let failure = self.rules.failure.lock().unwrap_or_else(PoisonError::into_inner).clone();
        failure.filter(|_| error.kind == ErrorKind::Unreachable).unwrap_or(error)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Rules {
    async fn serve(self: Arc<Self>, client: TcpStream) {
        let mut client = BufReader::new(client);
        // The failure is stored before the client's connection closes.
        if let Some(failure) = self.relay(&mut client).await.err().and_then(|error| Error::find_in(&error)) {
            *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(failure);
        }
    }

    async fn relay(&self, client: &mut BufReader<TcpStream>) -> io::Result<()> {
        let mut line = String::new();
        client.take(MAX_HEAD_BYTES).read_line(&mut line).await?;
        let (method, target) =
            line.split_once(' ').and_then(|(method, rest)| Some((method, rest.split(' ').next()?))).unwrap_or_default();
        let is_tunnel = method == "CONNECT";
        let target = if is_tunnel { format!("https://{target}") } else { target.to_owned() };
        let target: Uri = target.parse().map_err(io::Error::other)?;

        let addresses = resolve(&target).await;
        if addresses.iter().flatten().any(|address| (self.is_forbidden)(address.ip())) {
            let refusal = "it leads to a link-local or metadata address, which the operator does not contact";
            return Err(io::Error::other(ErrorKind::Invalid.because(refusal)));
        }
        let mut server;
        if let Some(proxy) = self.upstream.intercept(&target) {
            if proxy.uri().scheme_str() != Some("http") {
                return Err(io::Error::other(ErrorKind::NeedsPod.because("the proxy is not a plain HTTP proxy")));
            }
            server = connect(resolve(proxy.uri()).await).await?;
            if !is_tunnel {
                line += CLOSE;
            }
            if let Some(login) = proxy.basic_auth().and_then(|login| login.to_str().ok()) {
                line += &format!("proxy-authorization: {login}\r\n");
            }
            server.write_all(line.as_bytes()).await?;
        } else if is_tunnel {
            server = connect(addresses).await?;
            while client.take(MAX_HEAD_BYTES).read_line(&mut String::new()).await? > "\r\n".len() {}
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        } else {
            server = connect(addresses).await?;
            let path = target.path_and_query().map_or("/", |path| path.as_str());
            server.write_all(format!("{method} {path} HTTP/1.1\r\n{CLOSE}").as_bytes()).await?;
        }

        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (tokio::io::split(client), server.split());
        let answers = async {
            let mut buffer = vec![0; 16 << 10];
            while let count @ 1.. = from_server.read(&mut buffer).await? {
                if self.received.fetch_add(count as u64, Relaxed) > MAX_BYTES {
                    return Err(io::Error::other(ErrorKind::NeedsPod.because("the answers are too long")));
                }
                to_client.write_all(&buffer[..count]).await?;
            }
            Ok(())
        };
        tokio::select! {
            ended = answers => ended,
            ended = tokio::io::copy(&mut from_client, &mut to_server) => ended.map(drop),
        }
    }
}

async fn resolve(uri: &Uri) -> io::Result<Vec<SocketAddr>> {
    let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
    Ok(lookup_host((uri.host().unwrap_or_default().trim_matches(['[', ']']), port)).await?.collect())
}

async fn connect(addresses: io::Result<Vec<SocketAddr>>) -> io::Result<TcpStream> {
    let connected = async { TcpStream::connect(&addresses?[..]).await }.await;
    let server = connected
        .map_err(|cause| io::Error::other(ErrorKind::Unreachable.because(format!("cannot connect: {cause}"))))?;
    server.set_nodelay(true)?;
    Ok(server)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Access;

    /// Gives every request the same answer, and returns its own address and the requests.
    async fn server(answer: Vec<u8>) -> (SocketAddr, Arc<Mutex<Vec<String>>>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, requests) = (listener.local_addr().unwrap(), Arc::new(Mutex::new(Vec::new())));
        let seen = requests.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (mut client, mut head) = (BufReader::new(client), String::new());
                while client.read_line(&mut head).await.unwrap() > 2 {}
                seen.lock().unwrap().push(head);
                let _ = client.write_all(&answer).await;
            }
        });
        (address, requests)
    }

    async fn get(guard: &Guard, url: String) -> Result<usize> {
        Access::for_tenant([]).prepare_tls()?;
        let client = reqwest::Client::builder().proxy(reqwest::Proxy::all(&guard.url).unwrap()).build().unwrap();
        let body = async { client.get(url).send().await?.bytes().await }.await;
        body.map(|body| body.len()).map_err(|error| guard.explain(Error::no_answer(error)))
    }

    fn answer(length: usize) -> Vec<u8> {
        [b"HTTP/1.1 200 OK\r\n\r\n".to_vec(), vec![b'x'; length]].concat()
    }

    #[test]
    fn the_metadata_addresses_are_known_in_every_spelling() {
        let is_metadata = |address: &str| is_metadata_address(address.parse().unwrap());
        for address in "169.254.169.254 169.254.170.23 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe fd00:ec2::254 \
                        fd00:ec2::23 fe80::1 100.100.100.200"
            .split(' ')
        {
            assert!(is_metadata(address), "{address}");
        }
        assert!(!["10.0.0.1", "52.216.0.1", "fd00:10::1", "64:ff9b::34d8:1"].into_iter().any(is_metadata));
    }

    #[tokio::test]
    async fn a_forbidden_address_is_not_reached_by_its_number_or_its_name() {
        let (address, requests) = server(answer(1)).await;
        let guard = Guard::with(|address| address.is_loopback(), Matcher::builder().build()).await.unwrap();
        for url in [format!("http://{address}"), format!("https://localhost:{}", address.port())] {
            assert_eq!(get(&guard, url).await.unwrap_err().kind, ErrorKind::Invalid);
        }
        assert!(requests.lock().unwrap().is_empty());
    }

    #[tokio::test]
    async fn answers_pass_until_they_are_too_long() {
        let guard = Guard::with(|_| false, Matcher::builder().build()).await.unwrap();
        let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", 9 << 20);
        let (address, requests) = server([head.into_bytes(), vec![0; 9 << 20]].concat()).await;
        assert_eq!(get(&guard, format!("http://{address}")).await.unwrap(), 9 << 20);
        assert_eq!(get(&guard, format!("http://{address}")).await.unwrap_err().kind, ErrorKind::NeedsPod);
        assert!(requests.lock().unwrap()[0].starts_with("GET / HTTP/1.1\r\n"));
    }

    #[tokio::test]
    async fn the_operators_own_proxy_is_used_with_its_login() {
        let ((proxy, requests), (target, direct)) = (server(answer(3)).await, server(answer(1)).await);
        let guard =
            Guard::with(|_| false, Matcher::builder().all(format!("http://a:b@{proxy}")).build()).await.unwrap();
        assert_eq!(get(&guard, format!("http://{target}/x")).await.unwrap(), 3);
        let request = requests.lock().unwrap().remove(0);
        assert!(request.starts_with(&format!("GET http://{target}/x ")) && request.contains("Basic YTpi"), "{request}");
        assert!(request.contains(CLOSE), "{request}");
        assert!(direct.lock().unwrap().is_empty());
    }
}
