//! Runs the members of a group as processes of this machine.

use std::ffi::{OsStr, OsString};
use std::net::TcpListener;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::server::{Launch, Server, eventually, serve};

pub const KEY_VARIABLE: &str = "SHARDWRIGHT_GROUP_KEY";

/// What all members are started with.
pub struct Nodes {
    model: OsString,
    flags: String,
    count: usize,
    pub master_port: u16,
}

/// It answers as its leader.
pub struct Group {
    pub members: Vec<Server>,
}

pub fn nodes(model: impl AsRef<OsStr>, count: usize, flags: &str) -> Nodes {
    Nodes { model: model.as_ref().into(), flags: flags.into(), count, master_port: free_port() }
}

impl Nodes {
    /// Later flags replace earlier ones.
    pub fn member(&self, node_rank: usize, more_flags: &str) -> Launch {
        let Self { model, flags, count, master_port } = self;
        let flags =
            format!("--nnodes {count} --node-rank {node_rank} --master-port {master_port} {flags} {more_flags}");
        serve(model, &flags).env(KEY_VARIABLE, "the key").env("NCCL_SOCKET_IFNAME", "lo")
    }

    /// Starts the leader last.
    pub fn start_with(&self, change: impl Fn(usize, Launch) -> Launch) -> Group {
        let mut members = Vec::from_iter((0..self.count).rev().map(|rank| change(rank, self.member(rank, "")).start()));
        members.reverse();
        Group { members }
    }

    pub fn ready(&self) -> Group {
        self.start_with(|_, launch| launch).ready()
    }

    /// Each has these simulated GPUs.
    pub fn ready_on(&self, gpus: &str) -> Group {
        self.start_with(|_, launch| launch.on(gpus)).ready()
    }
}

impl Group {
    pub fn ready(mut self) -> Self {
        eventually("a group that is ready", || {
            for member in &mut self.members {
                assert!(member.exit_code().is_none(), "a member exited:\n{}", member.log());
            }
            self.members.iter().all(Server::is_ready).then_some(())
        });
        self
    }

    /// Waits until all have exited with an error, and returns their termination messages.
    pub fn failures(&mut self) -> Vec<String> {
        let failure = |member: &mut Server| {
            assert!(member.wait() > 0 && !member.log().contains("panicked"), "{}", member.log());
            member.termination_message()
        };
        self.members.iter_mut().map(failure).collect()
    }
}

impl Deref for Group {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.members[0]
    }
}

/// It is below the ports that the kernel hands out, so no other test's connection can take it before the leader does.
fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || 10_000 + ((std::process::id() * 199 + TAKEN.fetch_add(1, Relaxed)) % 19_000) as u16;
    std::iter::repeat_with(next).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
