//! One rank's connections, for sending and receiving. There is one for each peer and direction.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddrV4, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::operation::{Collective, Datatype, Kind};
use super::socket::{self, Secret, failure};
use crate::status::{Error, Result, Status, print_error, require};

/// A blocking `accept` could not be aborted.
const ACCEPT_INTERVAL: Duration = Duration::from_millis(2);

pub struct Links {
    rank: usize,
    secret: Secret,
    /// By rank.
    addresses: Vec<SocketAddrV4>,
    /// An error once the links are closed.
    state: Mutex<Result<State>>,
    closed: Condvar,
}

struct State {
    listener: TcpListener,
    /// By rank, the senders that wait for this rank's first receive from them.
    waiting: BTreeMap<usize, TcpStream>,
    links: BTreeMap<Kind, Arc<Link>>,
}

struct Link {
    socket: TcpStream,
    /// Keeps the transfers of two streams apart.
    busy: Mutex<()>,
}

impl Links {
    pub fn new(rank: usize, secret: Secret, listener: TcpListener, addresses: Vec<SocketAddrV4>) -> Result<Self> {
        listener.set_nonblocking(true).map_err(failure("listen"))?;
        let state = State { listener, waiting: BTreeMap::new(), links: BTreeMap::new() };
        Ok(Self { rank, secret, addresses, state: Mutex::new(Ok(state)), closed: Condvar::new() })
    }

    /// Makes the connection for a send or a receive, if this is the first. As in NCCL, the host then waits until the
    /// peer makes the matching call.
    pub fn connect(&self, kind: Kind) -> Result {
        if self.state.lock().as_ref().map_err(Clone::clone)?.links.contains_key(&kind) {
            return Ok(());
        }
        let unreachable = |peer| format!("connect rank {} with rank {peer} at {}", self.rank, self.addresses[peer]);
        match kind {
            Kind::Send(peer) => {
                let socket = socket::connect(self.addresses[peer], self.secret, &[self.rank as u64]);
                let link = self.add(kind, socket.map_err(failure(&unreachable(peer)))?)?;
                socket::read::<1>(&link.socket).map(drop).map_err(failure(&unreachable(peer)))
            }
            Kind::Receive(peer) => {
                let link = self.add(kind, self.accept(peer)?)?;
                socket::write(&link.socket, &[0]).map_err(failure(&unreachable(peer)))
            }
            Kind::AllReduce | Kind::AllGather => Ok(()),
        }
    }

    /// Returns once the peer has the bytes. NCCL may buffer a small send, but nothing can count on that.
    pub fn send(&self, operation: Collective, bytes: &[u8]) -> Result {
        self.transfer(operation, |mut socket| {
            socket.write_all(bytes)?;
            socket::read::<1>(socket).map(drop)
        })
    }

    pub fn receive(&self, operation: Collective) -> Result<Vec<u8>> {
        self.transfer(operation, |mut socket| {
            let mut bytes = vec![0; operation.input_bytes()];
            socket.read_exact(&mut bytes)?;
            socket::write(socket, &[0]).map(|()| bytes)
        })
    }

    /// Ends this rank's waits with `error`, and fails its later transfers.
    pub fn close(&self, error: &Error) {
        let mut state = self.state.lock();
        let Ok(open) = &*state else { return };
        for link in open.links.values() {
            // It fails only if the peer has closed it already.
            let _ = link.socket.shutdown(Shutdown::Both);
        }
        *state = Err(error.clone());
        self.closed.notify_all();
    }

    /// Waits until the links are closed, and tells why they were.
    pub fn hang(&self) -> Error {
        let mut state = self.state.lock();
        loop {
            match &*state {
                Ok(_) => self.closed.wait(&mut state),
                Err(error) => return error.clone(),
            }
        }
    }

    /// Waits for the matching call, checks that it agrees, and then has `carry` move the bytes.
    fn transfer<T>(&self, operation: Collective, carry: impl FnOnce(&TcpStream) -> io::Result<T>) -> Result<T> {
        let link = self.state.lock().as_ref().map_err(Clone::clone)?.links.get(&operation.kind).cloned();
        let link = link.ok_or_else(|| Status::Unknown.because("the simulator has a bug"))?;
        let _busy = link.busy.lock();
        let own = [operation.count as u64, operation.datatype.code().into()];
        let other = socket::write(&link.socket, &own).and_then(|()| socket::read(&link.socket));
        let other @ [count, code] = other.map_err(|error| self.lose_peer(operation, &error))?;
        require!(
            own == other,
            LaunchFailed,
            "a send and its receive disagree: rank {} calls {operation}, and its peer has {count} {}",
            self.rank,
            Datatype::parse(code as u32)?
        );
        carry(&link.socket).map_err(|error| self.lose_peer(operation, &error))
    }

    /// NCCL's kernel does not learn that its peer is gone. It spins until its own communicator is aborted.
    fn lose_peer(&self, operation: Collective, error: &io::Error) -> Error {
        if self.state.lock().is_ok() {
            print_error(format_args!("rank {} hangs in {operation}, as its peer is gone: {error}", self.rank));
        }
        self.hang()
    }

    fn add(&self, kind: Kind, socket: TcpStream) -> Result<Arc<Link>> {
        let link = Arc::new(Link { socket, busy: Mutex::default() });
        self.state.lock().as_mut().map_err(|error| error.clone())?.links.insert(kind, link.clone());
        Ok(link)
    }

    fn accept(&self, peer: usize) -> Result<TcpStream> {
        let mut state = self.state.lock();
        loop {
            let open = state.as_mut().map_err(|error| error.clone())?;
            if let Some(socket) = open.waiting.remove(&peer) {
                return Ok(socket);
            }
            match open.listener.accept() {
                Ok((socket, _)) => {
                    let greeting = MutexGuard::unlocked(&mut state, || socket::greeting(&socket, self.secret));
                    if let (Some([sender]), Ok(open)) = (greeting, &mut *state) {
                        open.waiting.insert(sender as usize, socket);
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.closed.wait_for(&mut state, ACCEPT_INTERVAL);
                }
                Err(error) => return Err(failure("accept a connection")(error)),
            }
        }
    }
}
