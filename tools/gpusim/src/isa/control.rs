//! Branches, barriers and the ways in which a thread ends.

use super::{Decoded, Decoder};
use crate::exec::{Action, Exchange};
use crate::status::Status;

const BARRIERS: u64 = 16;

pub fn branch(d: &mut Decoder) -> Decoded<Action> {
    d.flag("uni");
    d.label().map(Action::Branch)
}

pub fn exit(d: &mut Decoder) -> Decoded<Action> {
    d.flag("uni");
    Ok(Action::Exit)
}

pub fn trap() -> Action {
    Action::access(|_, _, lanes| Err(Status::LaunchFailed.because("trap").in_lane(lanes.trailing_zeros() as usize)))
}

pub fn grid_dependency(d: &mut Decoder) -> Decoded<Action> {
    if d.flag("launch_dependents") {
        return Ok(Action::compute(|_, _| {}));
    }
    d.expect(&["wait"])?;
    Ok(Action::access(|_, memory, lanes| {
        memory.overlap.wait(memory.site, lanes);
        Ok(())
    }))
}

pub fn barrier(name: &str, d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["sync"])?;
    if d.flag("warp") {
        let members = d.source()?;
        let meeting = Exchange::new(members, members, |_, _, _, _| {});
        return Ok(Action::Exchange(Exchange { orders_memory: true, ..meeting }));
    }
    d.flag("cta");
    let aligned = name == "bar" || d.flag("aligned");
    match d.immediate()? {
        id @ ..BARRIERS => Ok(Action::Barrier { id, aligned }),
        id => Err(format!("there is no barrier {id}")),
    }
}
