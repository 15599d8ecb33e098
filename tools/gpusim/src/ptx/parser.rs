//! The grammar of a module: directives, declarations and instructions.

use super::lexer::{Tokens, is_name};
use super::{Entry, Instruction, Module, Operand, Registers, Scope, Space, Type, Variable, invalid};
use crate::status::Result;

pub fn parse(text: &str) -> Result<Module<'_>> {
    let tokens = &mut Tokens::new(text);
    let mut module = header(tokens)?;
    loop {
        match tokens.peek() {
            "" => return Ok(module),
            linkage @ (".visible" | ".extern" | ".weak") => tokens.expect(linkage)?,
            ".file" => tokens.skip_line(),
            ".pragma" => tokens.skip_through(";")?,
            ".section" => tokens.skip_through("}")?,
            ".entry" => module.entries.push(entry(tokens)?),
            ".global" | ".const" | ".shared" => {
                module.variables.push(variable(tokens)?);
                tokens.expect(";")?;
            }
            ".func" => return Err(invalid(tokens.line(), "`.func` is not simulated: inline the function")),
            _ => return Err(tokens.unexpected("a kernel or a variable")),
        }
    }
}

fn header<'a>(tokens: &mut Tokens<'a>) -> Result<Module<'a>> {
    tokens.expect(".version")?;
    let version = tokens.require("a version", |token| {
        let (major, minor) = token.split_once('.')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    })?;
    tokens.expect(".target")?;
    let (target, target_is_exact) = tokens.require("a target", |token| {
        let digits = token.strip_prefix("sm_")?.trim_end_matches(['a', 'f']);
        Some((digits.parse().ok()?, !token.ends_with(digits)))
    })?;
    tokens.expect(".address_size")?;
    tokens.expect("64")?;
    Ok(Module { version, target, target_is_exact, ..Module::default() })
}

/// Items with commas between them, up to and including `end`.
fn list<'a, T>(tokens: &mut Tokens<'a>, end: &str, item: impl Fn(&mut Tokens<'a>) -> Result<T>) -> Result<Vec<T>> {
    let mut items = Vec::new();
    while !tokens.eat(end) {
        if !items.is_empty() {
            tokens.expect(",")?;
        }
        items.push(item(tokens)?);
    }
    Ok(items)
}

fn entry<'a>(tokens: &mut Tokens<'a>) -> Result<Entry<'a>> {
    tokens.expect(".entry")?;
    let mut entry = Entry { name: tokens.name()?, ..Entry::default() };
    if tokens.eat("(") {
        entry.parameters = list(tokens, ")", variable)?;
    }
    while !tokens.eat("{") {
        if tokens.eat(".maxntid") {
            entry.max_block = Some(dimensions(tokens)?);
        } else if tokens.eat(".reqntid") {
            entry.required_block = Some(dimensions(tokens)?);
        } else if tokens.eat(".minnctapersm") || tokens.eat(".maxnreg") {
            tokens.count()?;
        } else {
            return Err(tokens.unexpected("the kernel's body"));
        }
    }
    body(tokens, &mut entry)?;
    Ok(entry)
}

fn dimensions(tokens: &mut Tokens) -> Result<[u32; 3]> {
    let mut dimensions = [tokens.count()?, 1, 1];
    for dimension in &mut dimensions[1..] {
        if tokens.eat(",") {
            *dimension = tokens.count()?;
        }
    }
    Ok(dimensions)
}

fn body<'a>(tokens: &mut Tokens<'a>, entry: &mut Entry<'a>) -> Result {
    entry.scopes.push(Scope::default());
    let mut current = Some(0);
    while let Some(scope) = current {
        match tokens.peek() {
            "{" => {
                tokens.expect("{")?;
                current = Some(entry.scopes.len());
                entry.scopes.push(Scope { parent: Some(scope), ..Scope::default() });
            }
            "}" => {
                tokens.expect("}")?;
                current = entry.scopes[scope].parent;
            }
            ".loc" => tokens.skip_line(),
            ".pragma" => tokens.skip_through(";")?,
            ".shared" | ".local" => {
                entry.scopes[scope].variables.push(variable(tokens)?);
                tokens.expect(";")?;
            }
            word if word.starts_with(".reg") => entry.scopes[scope].registers.extend(registers(tokens)?),
            _ => statement(tokens, entry, scope)?,
        }
    }
    Ok(())
}

/// A label or an instruction.
fn statement<'a>(tokens: &mut Tokens<'a>, entry: &mut Entry<'a>, scope: usize) -> Result {
    let line = tokens.line();
    let guard = tokens.eat("@").then(|| scalar(tokens)).transpose()?;
    let word = tokens.name()?;
    if guard.is_none() && tokens.eat(":") {
        entry.scopes[scope].labels.insert(word, entry.instructions.len());
    } else {
        let operands = list(tokens, ";", operand)?;
        entry.instructions.push(Instruction { line, scope, guard, opcode: word, operands });
    }
    Ok(())
}

fn type_directive(token: &str) -> Option<Type> {
    Type::named(token.strip_prefix('.')?)
}

fn registers<'a>(tokens: &mut Tokens<'a>) -> Result<Vec<Registers<'a>>> {
    // Inline assembly often writes `.reg.b32`, without the space.
    let ty = match tokens.take(|token| type_directive(token.strip_prefix(".reg")?)) {
        Some(ty) => ty,
        None => tokens.expect(".reg").and_then(|()| tokens.require("a type", type_directive))?,
    };
    list(tokens, ";", |tokens| {
        let mut registers = Registers { name: tokens.name()?, count: None, ty };
        if tokens.eat("<") {
            registers.count = Some(tokens.count()? as usize);
            tokens.expect(">")?;
        }
        Ok(registers)
    })
}

fn alignment(tokens: &mut Tokens) -> Result<Option<usize>> {
    let power_of_two = |token: &str| token.parse::<u16>().ok().filter(|align| align.is_power_of_two()).map(usize::from);
    tokens.eat(".align").then(|| tokens.require("an alignment", power_of_two)).transpose()
}

fn space(token: &str) -> Option<Space> {
    Space::NAMES.iter().find(|(name, _)| Some(*name) == token.strip_prefix('.')).map(|(_, space)| *space)
}

fn variable<'a>(tokens: &mut Tokens<'a>) -> Result<Variable<'a>> {
    let line = tokens.line();
    let home = tokens.require("a state space", space)?;
    let align = alignment(tokens)?;
    let ty = tokens.require("a type", type_directive)?;
    if tokens.eat(".ptr") {
        // These describe what a parameter points at, and not the parameter.
        tokens.take(space);
        alignment(tokens)?;
    }
    let name = tokens.name()?;
    let mut size = ty.size();
    if tokens.eat("[") {
        size *= if tokens.peek() == "]" { 0 } else { tokens.count()? as usize };
        tokens.expect("]")?;
    }
    let values = match tokens.eat("=") {
        false => Vec::new(),
        true if tokens.eat("{") => list(tokens, "}", Tokens::literal)?,
        true => vec![tokens.literal()?],
    };
    let bytes = values.iter().flat_map(|value| value.bits(ty).to_le_bytes().into_iter().take(ty.size()));
    let initial: Vec<u8> = bytes.collect();
    if initial.len() > size {
        return Err(invalid(line, format_args!("`{name}` has more values than room")));
    }
    Ok(Variable { name, space: home, align: align.unwrap_or(ty.size()), size, initial })
}

fn operand<'a>(tokens: &mut Tokens<'a>) -> Result<Operand<'a>> {
    if tokens.eat("{") {
        return list(tokens, "}", scalar).map(Operand::Vector);
    }
    if tokens.eat("[") {
        let base = scalar(tokens)?;
        let offset = if tokens.eat("+") || tokens.peek() == "-" { tokens.offset()? } else { 0 };
        tokens.expect("]")?;
        return Ok(Operand::Address(Box::new(base), offset));
    }
    match scalar(tokens)? {
        Operand::Name(first) if tokens.eat("|") => Ok(Operand::Pair(first, tokens.name()?)),
        operand => Ok(operand),
    }
}

fn scalar<'a>(tokens: &mut Tokens<'a>) -> Result<Operand<'a>> {
    if tokens.eat("!") {
        tokens.name().map(Operand::Negated)
    } else if is_name(tokens.peek()) {
        tokens.name().map(Operand::Name)
    } else {
        tokens.literal().map(Operand::Literal)
    }
}
