//! The deadlock between loading code and a collective.
//!
//! CUDA loads a kernel at its first use. The load waits for the context to be idle, and meanwhile holds a lock of
//! the whole process, which other threads' launches need. A collective spins on its GPU until every rank has
//! launched it. So a load beside a collective in flight can stop all ranks for ever. On a GPU that takes bad luck;
//! here every such load is a fault.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Context;
use crate::collective::Member;
use crate::status::{Result, Status};

#[derive(Default)]
pub struct Loader {
    /// The description of each piece of code that the context has loaded.
    loaded: Mutex<HashSet<String>>,
    /// The context's rank in each of its communicators.
    members: Mutex<Vec<Member>>,
}

impl Loader {
    pub fn watch(&self, member: Member) {
        self.members.lock().push(member);
    }
}

impl Context {
    /// Loads code, whatever was loaded before.
    pub fn load(&self, code: &str) -> Result {
        self.check_load(code, None)
    }

    /// Loads code at its first use. Its description identifies it.
    pub fn load_once(&self, code: impl Display) -> Result {
        self.load_collective(code, None)
    }

    /// As [`Self::load_once`]. If the code is about to be launched by the rank `launcher`, its peers may be ahead.
    pub fn load_collective(&self, code: impl Display, launcher: Option<&Member>) -> Result {
        let code = code.to_string();
        if !self.loader.loaded.lock().contains(&code) {
            self.check_load(&code, launcher)?;
            self.loader.loaded.lock().insert(code);
        }
        Ok(())
    }

    fn check_load(&self, code: &str, launcher: Option<&Member>) -> Result {
        let members = self.loader.members.lock().clone();
        let is_launching =
            |member: &Member| launcher.is_some_and(|launcher| Arc::ptr_eq(&launcher.group, &member.group));
        let own = self.collective_in_flight().map(|(member, collective)| {
            format!(
                "its own {collective} among GPUs {:?} is in flight: the host has not waited for it",
                member.group.gpus()
            )
        });
        let conflict = own.or_else(|| {
            let (gpu, collective) =
                members.iter().filter(|member| !is_launching(member)).find_map(Member::peer_ahead)?;
            Some(format!("GPU {gpu} waits for it in {collective}"))
        });
        let Some(conflict) = conflict else { return Ok(()) };
        let error = Status::LaunchFailed
            .because(format_args!("deadlock: GPU {} loads {code} while {conflict}", self.gpu.index));
        self.device.fail(error.status);
        members.iter().for_each(|member| member.group.fail(&error));
        Err(error)
    }
}
