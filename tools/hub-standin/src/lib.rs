//! A stand-in for the Hugging Face hub, which serves folders as repositories and can misbehave on request.
//!
//! Like the real hub, it redirects small files within itself and large ones to a storage host, here a second port.

mod catalog;
mod content;
mod routes;
mod state;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::thread::{self, JoinHandle};

use tokio::sync::oneshot;

use catalog::Commit;
use state::Shared;
pub use state::{Fault, Request};

/// Serves on a thread of its own, until it is dropped.
pub struct StandIn {
    address: SocketAddr,
    state: Shared,
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl StandIn {
    /// Listens on a free port of the loopback interface.
    pub fn start() -> io::Result<Self> {
        Self::listen((Ipv4Addr::LOCALHOST, 0).into())
    }

    pub fn listen(address: SocketAddr) -> io::Result<Self> {
        Self::serve(TcpListener::bind(address)?, Shared::default())
    }

    /// Listens only once it holds the repositories, so that an open port means that it is ready.
    pub fn listen_with<'a>(address: SocketAddr, repos: impl Iterator<Item = (&'a str, &'a Path)>) -> io::Result<Self> {
        let state = Shared::default();
        for (repo, folder) in repos {
            state.lock().catalog.publish(repo, "main", Commit::read(folder)?);
        }
        Self::serve(TcpListener::bind(address)?, state)
    }

    fn serve(hub: TcpListener, state: Shared) -> io::Result<Self> {
        let address = hub.local_addr()?;
        let storage = TcpListener::bind((address.ip(), 0))?;
        state.lock().storage_port = storage.local_addr()?.port();

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        for (listener, routes) in [(hub, routes::hub(state.clone())), (storage, routes::storage(state.clone()))] {
            let _inside = runtime.enter();
            listener.set_nonblocking(true)?;
            runtime.spawn(axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).into_future());
        }
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || runtime.block_on(stopped).unwrap_or_default());
        Ok(Self { address, state, server: Some((stop, thread)) })
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Moves `main` to a commit of the folder's files, and returns that commit. Earlier ones stay readable.
    /// Files are hashed now and read when asked for, so they must stay as they are.
    pub fn publish(&self, repo: &str, folder: impl AsRef<Path>) -> io::Result<String> {
        self.publish_branch(repo, "main", folder)
    }

    pub fn publish_branch(&self, repo: &str, branch: &str, folder: impl AsRef<Path>) -> io::Result<String> {
        let commit = Commit::read(folder.as_ref())?;
        Ok(self.state.lock().catalog.publish(repo, branch, commit))
    }

    /// Makes `token` valid, and the only one that opens `repo`.
    pub fn gate(&self, repo: &str, token: &str) {
        self.state.lock().catalog.gate(repo, token);
    }

    /// Makes `token` valid, without opening any gated repository.
    pub fn issue_token(&self, token: &str) {
        self.state.lock().catalog.issue_token(token);
    }

    /// From now on, behaves as a simple mirror: no redirects, no error codes, and metadata only in answer to HEAD.
    pub fn act_as_simple_mirror(&self) {
        self.state.lock().is_simple_mirror = true;
    }

    /// Injects a fault into the next request for `file` to which it applies, once.
    pub fn inject(&self, file: &str, fault: Fault) {
        self.state.lock().faults.push((file.to_owned(), fault));
    }

    /// Answers all requests for `repo` with `status`, until that is `None` again.
    pub fn set_outage(&self, repo: &str, status: Option<u16>) {
        let outages = &mut self.state.lock().outages;
        match status {
            Some(status) => outages.insert(repo.to_owned(), status),
            None => outages.remove(repo),
        };
    }

    /// Every request so far, oldest first.
    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().requests.clone()
    }

    /// Closes the ports and every connection.
    pub fn stop(&mut self) {
        if let Some((stop, thread)) = self.server.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.stop();
    }
}
