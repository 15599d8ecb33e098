//! Takes one instruction apart: modifiers by name, operands in order.

use super::error::Decoded;
use super::symbols::{Symbol, Symbols};
use crate::exec::{Address, Predicate, Preset, Register};
use crate::ptx::{Instruction, Literal, Operand, Space, Type};

pub struct Decoder<'a, 's> {
    symbols: &'s mut Symbols<'a>,
    scope: usize,
    modifiers: Vec<&'a str>,
    operands: &'a [Operand<'a>],
    /// The last type taken, which says how to read a float literal.
    ty: Type,
}

impl<'a, 's> Decoder<'a, 's> {
    /// Also gives the instruction's bare name.
    pub fn new(source: &'a Instruction<'a>, symbols: &'s mut Symbols<'a>) -> (&'a str, Self) {
        let mut words = source.opcode.split('.');
        let name = words.next().unwrap_or_default();
        let modifiers = words.collect();
        (name, Self { symbols, scope: source.scope, modifiers, operands: &source.operands, ty: Type::Bits(64) })
    }

    pub fn finish(self) -> Decoded<()> {
        match (self.modifiers.first(), self.operands) {
            (Some(modifier), _) => Err(format!("unknown modifier `.{modifier}`")),
            (None, []) => Ok(()),
            (None, _) => Err("too many operands".into()),
        }
    }

    fn take<T>(&mut self, read: impl Fn(&str) -> Option<T>) -> Option<T> {
        let (index, value) = self.modifiers.iter().enumerate().find_map(|(index, name)| Some((index, read(name)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn choice<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        self.take(|modifier| choices.iter().find(|(name, _)| *name == modifier).map(|(_, value)| *value))
    }

    pub fn one_of(&mut self, names: &[&'static str]) -> Option<&'static str> {
        self.take(|modifier| names.iter().copied().find(|name| *name == modifier))
    }

    pub fn flag(&mut self, name: &'static str) -> bool {
        self.one_of(&[name]).is_some()
    }

    /// Takes modifiers that must all be there.
    pub fn expect(&mut self, names: &[&'static str]) -> Decoded<()> {
        names.iter().try_for_each(|name| self.flag(name).then_some(()).ok_or(format!("only `.{name}` is simulated")))
    }

    /// Refuses an instruction that is newer than the module's target, as ptxas does.
    pub fn needs_target(&self, sm: u32) -> Decoded<()> {
        if self.symbols.target() >= sm { Ok(()) } else { Err(format!("it needs `.target sm_{sm}` or later")) }
    }

    pub fn ty(&mut self) -> Decoded<Type> {
        self.ty = self.take(Type::named).ok_or("it has no known type")?;
        Ok(self.ty)
    }

    pub fn space(&mut self) -> Space {
        self.choice(&Space::NAMES).unwrap_or(Space::Generic)
    }

    /// The operands that have not been taken.
    pub fn remaining(&self) -> &'a [Operand<'a>] {
        self.operands
    }

    pub fn is_variable(&mut self, operand: &'a Operand<'a>) -> bool {
        self.symbol(operand).is_some_and(|symbol| symbol.space.is_some())
    }

    pub fn is_predicate(&mut self, operand: &'a Operand<'a>) -> bool {
        self.symbol(operand).is_some_and(|symbol| symbol.width == 1)
    }

    fn symbol(&mut self, operand: &'a Operand<'a>) -> Option<Symbol> {
        let Operand::Name(name) = operand else { return None };
        self.symbols.resolve(self.scope, name).ok()
    }

    fn operand(&mut self) -> Decoded<&'a Operand<'a>> {
        self.operands.split_off_first().ok_or_else(|| "too few operands".into())
    }

    pub fn constant(&mut self, value: u64) -> Register {
        self.symbols.preset(Preset::Constant(value))
    }

    pub fn source(&mut self) -> Decoded<Register> {
        self.operand().and_then(|operand| self.source_of(operand))
    }

    pub fn destination(&mut self) -> Decoded<Register> {
        self.operand().and_then(|operand| self.destination_of(operand))
    }

    /// `d` or `d|p`. Without a `p`, the second register is the sink.
    pub fn destination_pair(&mut self) -> Decoded<(Register, Register)> {
        match self.operand()? {
            Operand::Pair(first, second) => Ok((self.writable(first)?, self.writable(second)?)),
            operand => Ok((self.destination_of(operand)?, Symbols::SINK)),
        }
    }

    pub fn sources(&mut self, count: usize) -> Decoded<Vec<Register>> {
        self.vector(count)?.iter().map(|operand| self.source_of(operand)).collect()
    }

    pub fn destinations(&mut self, count: usize) -> Decoded<Vec<Register>> {
        self.vector(count)?.iter().map(|operand| self.destination_of(operand)).collect()
    }

    pub fn predicate(&mut self) -> Decoded<Predicate> {
        self.operand().and_then(|operand| self.predicate_of(operand))
    }

    pub fn predicate_of(&mut self, operand: &'a Operand<'a>) -> Decoded<Predicate> {
        Ok(match operand {
            Operand::Negated(name) => {
                Predicate { register: self.symbols.resolve(self.scope, name)?.register, negated: true }
            }
            _ => Predicate { register: self.source_of(operand)?, negated: false },
        })
    }

    pub fn immediate(&mut self) -> Decoded<u64> {
        match self.operand()? {
            Operand::Literal(Literal::Integer(value)) => Ok(*value),
            other => Err(format!("expected an integer, found {other:?}")),
        }
    }

    pub fn label(&mut self) -> Decoded<usize> {
        match self.operand()? {
            Operand::Name(name) => self.symbols.label(self.scope, name),
            other => Err(format!("expected a label, found {other:?}")),
        }
    }

    pub fn address(&mut self, space: Space) -> Decoded<Address> {
        let Operand::Address(base, offset) = self.operand()? else { return Err("expected an address".into()) };
        let Operand::Name(name) = **base else {
            return Ok(Address { space, base: self.source_of(base)?, offset: *offset, width_mask: u64::MAX });
        };
        let symbol = self.symbols.resolve(self.scope, name)?;
        let space = match symbol.space {
            Some(home) if space != home && space != Space::Generic => {
                return Err(format!("`{name}` is in another space"));
            }
            home => home.unwrap_or(space),
        };
        Ok(Address { space, base: symbol.register, offset: *offset, width_mask: u64::MAX >> (64 - symbol.width) })
    }

    fn vector(&mut self, count: usize) -> Decoded<&'a [Operand<'a>]> {
        let elements = match self.operand()? {
            Operand::Vector(elements) => elements,
            single => std::slice::from_ref(single),
        };
        if elements.len() == count { Ok(elements) } else { Err(format!("expected a vector of {count}")) }
    }

    fn source_of(&mut self, operand: &'a Operand<'a>) -> Decoded<Register> {
        match operand {
            Operand::Name(name) => Ok(self.symbols.resolve(self.scope, name)?.register),
            Operand::Literal(literal) => Ok(self.constant(literal.bits(self.ty))),
            other => Err(format!("expected a register or a number, found {other:?}")),
        }
    }

    fn destination_of(&mut self, operand: &'a Operand<'a>) -> Decoded<Register> {
        match operand {
            Operand::Name(name) => self.writable(name),
            other => Err(format!("expected a register, found {other:?}")),
        }
    }

    fn writable(&mut self, name: &'a str) -> Decoded<Register> {
        if name == "_" {
            return Ok(Symbols::SINK);
        }
        let symbol = self.symbols.resolve(self.scope, name)?;
        if symbol.writable { Ok(symbol.register) } else { Err(format!("`{name}` cannot be written")) }
    }
}
