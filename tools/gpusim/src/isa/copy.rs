//! `cp.async`, from global to shared memory.

use super::error::unsupported;
use super::movement::PREFETCH_SIZES;
use super::{Decoded, Decoder};
use crate::exec::{Access, Action, Payload, each_lane};
use crate::ptx::Space;
use crate::status::Status;

pub fn copy_async(d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["async"])?;
    match d.one_of(&["commit_group", "wait_all", "wait_group", "ca", "cg"]) {
        Some("commit_group") => Ok(groups(true, None)),
        Some("wait_all") => Ok(groups(true, Some(0))),
        Some("wait_group") => d.immediate().map(|spared| groups(false, Some(spared))),
        Some("ca") => start(d, &[4, 8, 16]),
        Some(_) => start(d, &[16]),
        None => unsupported(),
    }
}

/// Closes the open group, or waits for all but some closed ones, or both.
fn groups(commits: bool, spared: Option<u64>) -> Action {
    Action::access(move |_, memory, lanes| {
        if commits {
            memory.shared.commit(memory.site, lanes);
        }
        if let Some(spared) = spared {
            memory.shared.wait(memory.site, lanes, spared);
        }
        Ok(())
    })
}

fn start(d: &mut Decoder, sizes: &[u64]) -> Decoded<Action> {
    d.one_of(PREFETCH_SIZES);
    let (Space::Shared, Space::Global) = (d.space(), d.space()) else { return unsupported() };
    let (to, from, size) = (d.address(Space::Shared)?, d.address(Space::Global)?, d.immediate()?);
    if !sizes.contains(&size) || d.remaining().first().is_some_and(|operand| d.is_predicate(operand)) {
        return unsupported();
    }
    // Only this many bytes are read, and zeros fill the rest.
    let source_size = if d.remaining().is_empty() { d.constant(size) } else { d.source()? };
    let size = size as usize;
    Ok(Action::access(move |registers, memory, lanes| {
        let read_by = |lane: usize| registers[source_size][lane] as u32 as usize;
        let (mut payload, mut rest) = (Payload::default(), lanes);
        while let Some(first) = each_lane(rest).next() {
            let read = read_by(first);
            let alike = each_lane(rest).fold(0, |alike, lane| alike | u32::from(read_by(lane) == read) << lane);
            rest &= !alike;
            if read > size {
                return Err(Status::IllegalInstruction.because("it reads more than it copies").in_lane(first));
            }
            if read > 0 {
                memory.load(&Access { size: read, ..from.resolve(registers, alike, size)? }, &mut payload)?;
            }
        }
        memory.store_async(&to.resolve(registers, lanes, size)?, &payload)
    }))
}
