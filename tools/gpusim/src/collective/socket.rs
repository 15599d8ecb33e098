//! The TCP sockets over which ranks meet and send.

use std::ffi::CStr;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::ptr::null_mut;
use std::time::Duration;
use std::{env, iter};

use crate::status::{Error, Result, Status};

/// How long a stranger's connection can hold a listener up.
const GREETING_TIMEOUT: Duration = Duration::from_secs(20);

/// Known only to the ranks of one communicator. It opens each of their connections.
pub type Secret = [u64; 2];

/// Listens on a free port of the interface that NCCL would pick.
pub fn listen() -> Result<(TcpListener, SocketAddrV4)> {
    let ip = own_address()?;
    let listener = TcpListener::bind((ip, 0)).map_err(failure("listen"))?;
    let port = listener.local_addr().map_err(failure("listen"))?.port();
    Ok((listener, SocketAddrV4::new(ip, port)))
}

pub fn connect(address: SocketAddrV4, secret: Secret, greeting: &[u64]) -> io::Result<TcpStream> {
    let socket = TcpStream::connect(address)?;
    socket.set_nodelay(true)?;
    write(&socket, &[&secret, greeting].concat())?;
    Ok(socket)
}

/// What the other end gave to [`connect`], if it knows the secret.
pub fn greeting<const N: usize>(socket: &TcpStream, secret: Secret) -> Option<[u64; N]> {
    socket.set_nodelay(true).ok()?;
    socket.set_read_timeout(Some(GREETING_TIMEOUT)).ok()?;
    read(socket).ok().filter(|told| *told == secret)?;
    let greeting = read(socket).ok()?;
    socket.set_read_timeout(None).ok().map(|()| greeting)
}

pub fn write(mut socket: &TcpStream, words: &[u64]) -> io::Result<()> {
    socket.write_all(bytemuck::cast_slice(words))
}

pub fn read<const N: usize>(mut socket: &TcpStream) -> io::Result<[u64; N]> {
    let mut words = [0; N];
    socket.read_exact(bytemuck::cast_slice_mut(&mut words)).map(|()| words)
}

pub fn encode(address: SocketAddrV4) -> u64 {
    u64::from(address.ip().to_bits()) << 16 | u64::from(address.port())
}

pub fn decode(word: u64) -> SocketAddrV4 {
    SocketAddrV4::new(Ipv4Addr::from_bits((word >> 16) as u32), word as u16)
}

pub fn failure(action: &str) -> impl FnOnce(io::Error) -> Error {
    move |error| Status::OperatingSystem.because(format_args!("cannot {action}: {error}"))
}

/// That of the first interface which `NCCL_SOCKET_IFNAME` allows. Without it, loopback and bridges come last.
fn own_address() -> Result<Ipv4Addr> {
    let interfaces = interfaces().map_err(failure("list the network interfaces"))?;
    let first = |list: &str| interfaces.iter().find(|(name, _)| allows(list, name)).map(|&(_, address)| address);
    let (found, cause) = match env::var("NCCL_SOCKET_IFNAME").ok().filter(|list| !list.is_empty()) {
        Some(list) => (first(&list), format!("NCCL_SOCKET_IFNAME={list} allows no interface with an IPv4 address")),
        None => (first("^docker,lo,virbr").or_else(|| first("lo")), "no interface has an IPv4 address".into()),
    };
    found.ok_or_else(|| Status::OperatingSystem.because(cause))
}

/// The list has prefixes, or whole names after `=`. A leading `^` makes it one of exceptions.
fn allows(list: &str, name: &str) -> bool {
    match (list.strip_prefix('^'), list.strip_prefix('=')) {
        (Some(exceptions), _) => !allows(exceptions, name),
        (_, Some(names)) => names.split(',').any(|whole| name == whole),
        _ => list.split(',').any(|prefix| name.starts_with(prefix)),
    }
}

/// The name and the IPv4 address of each interface that is up.
fn interfaces() -> io::Result<Vec<(String, Ipv4Addr)>> {
    let mut list = null_mut();
    // SAFETY: the pointer is to a live pointer.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the entries, their names and their addresses live until the list is freed, after their last use. An
    // address of the family AF_INET is a `sockaddr_in`.
    unsafe {
        let describe = |entry: &libc::ifaddrs| {
            let is_ipv4 = i32::from(entry.ifa_addr.as_ref()?.sa_family) == libc::AF_INET;
            (is_ipv4 && entry.ifa_flags & libc::IFF_RUNNING as u32 != 0).then(|| {
                let address = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr;
                (CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(), address.to_ne_bytes().into())
            })
        };
        let found = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()).filter_map(describe).collect();
        libc::freeifaddrs(list);
        Ok(found)
    }
}
