//! Control flow within a warp.
//!
//! Lanes that branch apart form separate paths. The path that is earliest in the program runs first, and paths
//! that meet are merged, so lanes reconverge soon. Where they must be together, a path waits for the others.

use super::{ALL_LANES, Action, Exchange, Fault, Instruction, LANES, Mask, Memory, Outcome, Registers, Row, each_lane};
use crate::status::Status;

#[derive(Clone, Copy)]
struct Path {
    /// The index of the next instruction.
    at: usize,
    lanes: Mask,
}

/// A fault, and the index of the instruction at which it happened.
pub type Stop = (usize, Box<Fault>);

pub struct Warp<'a> {
    program: &'a [Instruction],
    pub registers: Registers<'a>,
    /// The lanes that have not exited.
    live: Mask,
    ready: Vec<Path>,
    waiting: Vec<Path>,
}

impl<'a> Warp<'a> {
    pub fn new(program: &'a [Instruction], registers: Registers<'a>) -> Self {
        Self { program, registers, live: 0, ready: Vec::new(), waiting: Vec::new() }
    }

    pub fn start(&mut self, lanes: Mask) {
        self.live = lanes;
        self.ready.push(Path { at: 0, lanes });
    }

    /// Runs until every lane has exited or waits at a barrier.
    pub fn run(&mut self, memory: &mut Memory) -> Result<(), Stop> {
        loop {
            while let Some(earliest) = (0..self.ready.len()).min_by_key(|&index| self.ready[index].at) {
                let path = self.ready.swap_remove(earliest);
                self.follow(path, memory)?;
            }
            self.wake(memory);
            if self.ready.is_empty() {
                return self.check_barrier();
            }
        }
    }

    /// The id of the barrier at which the warp waits, and the index of that instruction. None once it has exited.
    pub fn barrier(&self) -> Option<(u64, usize)> {
        self.waiting.iter().find_map(|path| match self.program[path.at].action {
            Action::Barrier { id, .. } => Some((id, path.at)),
            _ => None,
        })
    }

    pub fn pass_barrier(&mut self) {
        self.ready.extend(self.waiting.drain(..).map(|path| Path { at: path.at + 1, ..path }));
    }

    /// Runs one path until it splits, waits, exits or catches up with another.
    fn follow(&mut self, Path { mut at, lanes }: Path, memory: &mut Memory) -> Result<(), Stop> {
        let next_path = self.ready.iter().map(|path| path.at).min().unwrap_or(usize::MAX);
        while at < next_path {
            let Some(Instruction { guard, action, line, .. }) = self.program.get(at) else {
                self.live &= !lanes;
                return Ok(());
            };
            let active = guard.map_or(lanes, |guard| lanes & guard.holds_in(&self.registers[guard.register]));
            memory.site.line = *line as u32;
            memory.executed += 1;
            let together = active == self.live;
            match action {
                _ if active == 0 => {}
                Action::Compute(work) => work(&mut self.registers, active),
                Action::Access(work) => work(&mut self.registers, memory, active).map_err(|fault| (at, fault))?,
                Action::WholeWarp(work) if active == ALL_LANES => {
                    work(&mut self.registers, memory, active).map_err(|fault| (at, fault))?;
                }
                Action::Branch(target) if active == lanes => {
                    at = *target;
                    continue;
                }
                Action::Exchange(exchange) if together => {
                    self.exchange(exchange, memory).map_err(|fault| (at, fault))?
                }
                _ => {
                    join(&mut self.ready, at + 1, lanes & !active);
                    match action {
                        Action::Branch(target) => join(&mut self.ready, *target, active),
                        Action::Exit => self.live &= !active,
                        _ => join(&mut self.waiting, at, active),
                    }
                    return Ok(());
                }
            }
            at += 1;
        }
        join(&mut self.ready, at, lanes);
        Ok(())
    }

    /// The usual exchange, in which all live lanes take part at once.
    fn exchange(&mut self, exchange: &Exchange, memory: &mut Memory) -> Outcome {
        let members = &self.registers[exchange.members];
        let everyone = members.iter().fold(ALL_LANES, |common, &mask| common & mask as Mask) == ALL_LANES;
        if !everyone && let Some(lane) = each_lane(self.live).find(|&lane| !agrees(members, lane, self.live, self.live))
        {
            let cause = "the member mask leaves this lane out, or names a lane with another mask";
            return Err(Status::IllegalInstruction.because(cause).in_lane(lane));
        }
        order_memory(exchange, members, self.live, memory);
        let offers = self.registers[exchange.offer];
        (exchange.receive)(&mut self.registers, self.live, &offers, self.live);
        Ok(())
    }

    /// Makes ready the waiting lanes whose partners have all arrived.
    fn wake(&mut self, memory: &mut Memory) {
        let program = self.program;
        let waiting = std::mem::take(&mut self.waiting);
        // Offers are gathered first, since a lane that receives may overwrite what it offered.
        let (mut offers, mut members) = ([0; LANES], [0; LANES]);
        for path in &waiting {
            if let Action::Exchange(exchange) = &program[path.at].action {
                for lane in each_lane(path.lanes) {
                    offers[lane] = self.registers[exchange.offer][lane];
                    members[lane] = self.registers[exchange.members][lane];
                }
            }
        }
        for &Path { at, lanes } in &waiting {
            let woken = match &program[at].action {
                Action::WholeWarp(_) if lanes == ALL_LANES => {
                    join(&mut self.ready, at, lanes);
                    lanes
                }
                Action::Exchange(exchange) => {
                    let alike = waiting.iter().filter(|other| program[other.at].opcode == program[at].opcode);
                    let present = alike.fold(0, |present, other| present | other.lanes);
                    let complete = each_lane(lanes).filter(|&lane| agrees(&members, lane, self.live, present));
                    let complete = complete.fold(0, |complete, lane| complete | 1 << lane);
                    order_memory(exchange, &members, complete, memory);
                    (exchange.receive)(&mut self.registers, complete, &offers, present);
                    join(&mut self.ready, at + 1, complete);
                    complete
                }
                _ => 0,
            };
            join(&mut self.waiting, at, lanes & !woken);
        }
    }

    /// When no path can run, all must be at the same barrier. Otherwise a GPU would hang, or compute nonsense.
    fn check_barrier(&self) -> Result<(), Stop> {
        for path in &self.waiting {
            let cause = match self.program[path.at].action {
                Action::Barrier { id, aligned } => match self.barrier() {
                    Some((first_id, first_at)) if id != first_id || (aligned && path.at != first_at) => {
                        "the lanes of a warp wait at different barriers"
                    }
                    _ => continue,
                },
                _ => "deadlock: it waits for lanes that never arrive",
            };
            return Err((path.at, Status::LaunchFailed.because(cause).in_lane(path.lanes.trailing_zeros() as usize)));
        }
        Ok(())
    }
}

/// Tells the race detector of each group of `lanes` that has synchronised.
fn order_memory(exchange: &Exchange, members: &Row, mut lanes: Mask, memory: &mut Memory) {
    while exchange.orders_memory && lanes != 0 {
        let group = members[lanes.trailing_zeros() as usize] as Mask;
        memory.shared.sync_warp(memory.site, group);
        lanes &= !group;
    }
}

/// Whether a lane is in its own member mask, and all live lanes of that mask have arrived with the same mask.
fn agrees(members: &Row, lane: usize, live: Mask, present: Mask) -> bool {
    let mask = members[lane] as Mask;
    mask >> lane & 1 == 1
        && mask & live & !present == 0
        && each_lane(mask & live).all(|member| members[member] as Mask == mask)
}

fn join(paths: &mut Vec<Path>, at: usize, lanes: Mask) {
    match paths.iter_mut().find(|path| path.at == at) {
        Some(path) => path.lanes |= lanes,
        None if lanes != 0 => paths.push(Path { at, lanes }),
        None => {}
    }
}
