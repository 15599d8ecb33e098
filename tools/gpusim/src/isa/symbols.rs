//! Gives each name in a kernel its register, and each variable its address.

use std::collections::HashMap;
use std::ops::Range;

use super::Decoded;
use crate::exec::{Instruction, Kernel, LANES, MAX_SHARED, Preset, Register};
use crate::ptx::{Entry, Module, Space, Variable};
use crate::status::{Result, require};

const MAX_PARAMETERS: usize = 4096;
const MAX_LOCAL: usize = 512 * 1024;

#[derive(Clone, Copy)]
pub struct Symbol {
    pub register: Register,
    pub width: u32,
    pub writable: bool,
    /// For a variable, the space that it is in. The register then holds its address there.
    pub space: Option<Space>,
}

pub struct Symbols<'a> {
    module: &'a Module<'a>,
    entry: &'a Entry<'a>,
    globals: &'a HashMap<String, u64>,
    /// By name and declaring scope, which is none outside the body. Only what is used takes room.
    known: HashMap<(Option<usize>, &'a str), Symbol>,
    presets: HashMap<Preset, Register>,
    register_count: usize,
    parameters: Vec<Range<usize>>,
    shared_size: usize,
    dynamic_shared_align: usize,
    local_size: usize,
}

impl<'a> Symbols<'a> {
    /// Takes what is written to `_`.
    pub const SINK: Register = Register(0);

    pub fn new(module: &'a Module<'a>, entry: &'a Entry<'a>, globals: &'a HashMap<String, u64>) -> Self {
        let mut end = 0;
        Self {
            module,
            entry,
            globals,
            known: HashMap::new(),
            presets: HashMap::new(),
            register_count: 1,
            parameters: entry.parameters.iter().map(|parameter| place(&mut end, parameter)).collect(),
            shared_size: 0,
            dynamic_shared_align: 1,
            local_size: 0,
        }
    }

    pub fn preset(&mut self, preset: Preset) -> Register {
        match self.presets.get(&preset) {
            Some(&register) => register,
            None => {
                let register = self.fresh_register();
                *self.presets.entry(preset).or_insert(register)
            }
        }
    }

    /// The `sm_` number that the module was compiled for.
    pub fn target(&self) -> u32 {
        self.module.target
    }

    pub fn label(&self, scope: usize, name: &str) -> Decoded<usize> {
        let target = self.outwards(scope).find_map(|scope| self.entry.scopes[scope].labels.get(name));
        target.copied().ok_or_else(|| format!("unknown label `{name}`"))
    }

    pub fn resolve(&mut self, scope: usize, name: &'a str) -> Decoded<Symbol> {
        for scope in self.outwards(scope).map(Some).chain([None]) {
            if let Some(&symbol) = self.known.get(&(scope, name)) {
                return Ok(symbol);
            }
            if let Some(symbol) = self.define(scope, name) {
                self.known.insert((scope, name), symbol);
                return Ok(symbol);
            }
        }
        Err(format!("unknown name `{name}`"))
    }

    pub fn into_kernel(self, instructions: Vec<Instruction>) -> Result<Kernel> {
        let Entry { name, max_block, required_block, .. } = *self.entry;
        let parameter_size = self.parameters.last().map_or(0, |last| last.end);
        for (what, size, limit) in [
            ("parameters", parameter_size, MAX_PARAMETERS),
            ("static shared memory", self.shared_size, MAX_SHARED),
            ("local memory", self.local_size, MAX_LOCAL),
        ] {
            require!(size <= limit, InvalidPtx, "`{name}` has {size} bytes of {what}, more than {limit}");
        }
        let static_shared = self.shared_size.next_multiple_of(self.dynamic_shared_align);
        Ok(Kernel {
            name: name.to_owned(),
            parameters: self.parameters,
            max_block,
            required_block,
            static_shared,
            max_dynamic_shared: MAX_SHARED.saturating_sub(static_shared).into(),
            local_size: self.local_size,
            register_count: self.register_count,
            presets: self.presets.into_iter().map(|(preset, register)| (register, preset)).collect(),
            instructions,
        })
    }

    fn outwards(&self, scope: usize) -> impl Iterator<Item = usize> + use<'a> {
        let scopes = &self.entry.scopes;
        std::iter::successors(Some(scope), |&scope| scopes[scope].parent)
    }

    /// Makes room for `name`, if this scope declares it.
    fn define(&mut self, scope: Option<usize>, name: &str) -> Option<Symbol> {
        let (module, entry) = (self.module, self.entry);
        let named = |variable: &Variable| variable.name == name;
        if let Some(scope) = scope.map(|scope| &entry.scopes[scope]) {
            if let Some(family) = scope.registers.iter().find(|family| family.declares(name)) {
                return Some(Symbol {
                    register: self.fresh_register(),
                    width: family.ty.width(),
                    writable: true,
                    space: None,
                });
            }
            return self.variable(scope.variables.iter().find(|variable| named(variable))?);
        }
        if let Some(index) = entry.parameters.iter().position(named) {
            return Some(self.read_only(Preset::Constant(self.parameters[index].start as u64), Some(Space::Param)));
        }
        match special_register(name) {
            Some(preset) => Some(self.read_only(preset, None)),
            None => self.variable(module.variables.iter().find(|variable| named(variable))?),
        }
    }

    fn variable(&mut self, variable: &Variable) -> Option<Symbol> {
        let address = match variable.space {
            Space::Shared if variable.size == 0 => {
                self.dynamic_shared_align = self.dynamic_shared_align.max(variable.align);
                Preset::DynamicSharedStart
            }
            Space::Shared => Preset::Constant(place(&mut self.shared_size, variable).start as u64),
            Space::Local => Preset::Constant(place(&mut self.local_size, variable).start as u64),
            _ => Preset::Constant(*self.globals.get(variable.name)?),
        };
        Some(self.read_only(address, Some(variable.space)))
    }

    fn read_only(&mut self, preset: Preset, space: Option<Space>) -> Symbol {
        Symbol { register: self.preset(preset), width: 64, writable: false, space }
    }

    fn fresh_register(&mut self) -> Register {
        self.register_count += 1;
        Register(self.register_count - 1)
    }
}

/// Appends a variable to a space that so far ends at `end`.
fn place(end: &mut usize, variable: &Variable) -> Range<usize> {
    let start = end.next_multiple_of(variable.align);
    *end = start + variable.size;
    start..*end
}

fn special_register(name: &str) -> Option<Preset> {
    let (name, axis) = name.split_once('.').unwrap_or((name, ""));
    match (name, ["x", "y", "z"].iter().position(|known| *known == axis)) {
        ("%tid", Some(axis)) => Some(Preset::Thread(axis)),
        ("%ntid", Some(axis)) => Some(Preset::BlockSize(axis)),
        ("%ctaid", Some(axis)) => Some(Preset::Block(axis)),
        ("%nctaid", Some(axis)) => Some(Preset::GridSize(axis)),
        ("%laneid", None) => Some(Preset::Lane),
        ("WARP_SZ", None) => Some(Preset::Constant(LANES as u64)),
        _ => None,
    }
}
