//! Reads a pickle as data. Nothing is imported or called: a call is recorded, if its function is on the allow-list.
//!
//! serde-pickle has neither the persistent ids nor the calls that a checkpoint is made of. Objects refer to each other
//! by index, so no depth of nesting takes any stack, and a shared object is never copied.

use std::collections::HashMap;
use std::io::{BufRead, ErrorKind, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::Dtype as Type;

/// A tensor takes about 150 bytes and 30 instructions, so both allow over 100,000 tensors in one file.
pub const MAX_BYTES: u64 = 32 << 20;
const MAX_INSTRUCTIONS: usize = 4 << 20;
const MAX_TEXT_BYTES: u64 = 1024;
const DAMAGED: &str = "its pickle is damaged";

/// The index of an object in its pickle.
#[derive(Clone, Copy)]
pub struct Id(u32);

/// All that a pickle may name.
#[derive(Clone, Copy, PartialEq)]
pub enum Global {
    OrderedDict,
    RebuildTensor,
    RebuildParameter,
    Storage(Type),
}

impl Global {
    fn find(module: &str, name: &str) -> Result<Self> {
        Ok(match (module, name) {
            ("collections", "OrderedDict") => Self::OrderedDict,
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2") => Self::RebuildTensor,
            ("torch._utils", "_rebuild_parameter") => Self::RebuildParameter,
            ("torch", "BFloat16Storage") => Self::Storage(Type::BF16),
            ("torch", "BoolStorage") => Self::Storage(Type::BOOL),
            ("torch", "ByteStorage") => Self::Storage(Type::U8),
            ("torch", "CharStorage") => Self::Storage(Type::I8),
            ("torch", "DoubleStorage") => Self::Storage(Type::F64),
            ("torch", "FloatStorage") => Self::Storage(Type::F32),
            ("torch", "HalfStorage") => Self::Storage(Type::F16),
            ("torch", "IntStorage") => Self::Storage(Type::I32),
            ("torch", "LongStorage") => Self::Storage(Type::I64),
            ("torch", "ShortStorage") => Self::Storage(Type::I16),
            _ => bail!(
                "its pickle asks for {:?}, and only plain tensors are read: a pickle is never executed. \
                 Convert the weights to safetensors",
                format!("{module}.{name}")
            ),
        })
    }
}

pub enum Object {
    None,
    /// Also a boolean.
    Integer(i128),
    Float,
    Text(String),
    /// A list or a tuple.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Global(Global),
    /// A function, and the sequence of its arguments.
    Call(Global, Id),
    /// A reference to what is stored outside the pickle.
    Persistent(Id),
}

pub struct Pickle {
    objects: Vec<Object>,
    pub root: Id,
}

impl Pickle {
    /// Reads up to the end of one pickle, and no further.
    pub fn read(input: impl BufRead) -> Result<Self> {
        let (objects, stack, marks, memo) = Default::default();
        let mut machine = Machine { input: input.take(MAX_BYTES), objects, stack, marks, memo };
        for _ in 0..MAX_INSTRUCTIONS {
            if let Some(root) = machine.step()? {
                return Ok(Self { objects: machine.objects, root });
            }
        }
        bail!("its pickle has more than {MAX_INSTRUCTIONS} instructions")
    }

    pub fn get(&self, id: Id) -> &Object {
        &self.objects[id.0 as usize]
    }

    pub fn integer(&self, id: Id) -> Option<i128> {
        if let Object::Integer(value) = self.get(id) { Some(*value) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) = self.get(id) { Some(text) } else { None }
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Object::Sequence(items) = self.get(id) { Some(items) } else { None }
    }

    /// The keys and values of a dict.
    pub fn entries(&self, id: Id) -> Option<&[[Id; 2]]> {
        if let Object::Dict(items) = self.get(id) { Some(items.as_chunks().0) } else { None }
    }
}

/// The stack machine that Python's pickletools describes, with the instructions of protocols 2 to 5.
struct Machine<R> {
    input: std::io::Take<R>,
    objects: Vec<Object>,
    stack: Vec<Id>,
    /// The stack's height at each open `MARK`.
    marks: Vec<usize>,
    memo: HashMap<u32, Id>,
}

impl<R: BufRead> Machine<R> {
    /// Runs one instruction. The last one returns the pickle's value.
    fn step(&mut self) -> Result<Option<Id>> {
        match self.unsigned(1)? as u8 {
            b'.' => return self.pop().map(Some),
            // PROTO and FRAME
            0x80 => ensure!((2..=5).contains(&self.unsigned(1)?), "its pickle's protocol is not 2 to 5"),
            0x95 => _ = self.unsigned(8)?,
            b'(' => self.marks.push(self.stack.len()),
            // BINPUT, LONG_BINPUT and MEMOIZE
            code @ (b'q' | b'r' | 0x94) => {
                let key = match code {
                    b'q' => self.unsigned(1)?,
                    b'r' => self.unsigned(4)?,
                    _ => self.memo.len() as u64,
                };
                self.memo.insert(key as u32, *self.stack.last().context(DAMAGED)?);
            }
            // BINGET and LONG_BINGET
            code @ (b'h' | b'j') => {
                let key = self.unsigned(if code == b'h' { 1 } else { 4 })? as u32;
                self.stack.push(*self.memo.get(&key).context(DAMAGED)?);
            }
            // APPEND, APPENDS, SETITEM and SETITEMS
            code @ (b'a' | b'e' | b's' | b'u') => {
                let items = match code {
                    b'a' => self.pop_last(1)?,
                    b's' => self.pop_last(2)?,
                    _ => self.pop_to_mark()?,
                };
                match (code, self.top()?) {
                    (b'a' | b'e', Object::Sequence(own)) => own.extend(items),
                    (b's' | b'u', Object::Dict(own)) if items.len() % 2 == 0 => own.extend(items),
                    _ => bail!(DAMAGED),
                }
            }
            // BUILD. It gives a state dict its `_metadata`, which has only the versions of modules.
            b'b' => {
                self.pop()?;
                ensure!(matches!(self.top()?, Object::Dict(_)), "its pickle sets the state of an object");
            }
            code => {
                let object = self.object(code)?;
                self.stack.push(Id(self.objects.len() as u32));
                self.objects.push(object);
            }
        }
        Ok(None)
    }

    /// Runs an instruction that makes an object.
    fn object(&mut self, code: u8) -> Result<Object> {
        Ok(match code {
            b'N' => Object::None,
            // NEWTRUE and NEWFALSE
            0x88 | 0x89 => Object::Integer((code == 0x88).into()),
            // BININT1, BININT2, BININT and LONG1
            b'K' => Object::Integer(self.unsigned(1)?.into()),
            b'M' => Object::Integer(self.unsigned(2)?.into()),
            b'J' => Object::Integer((self.unsigned(4)? as i32).into()),
            0x8a => {
                let (length, mut bytes) = (self.unsigned(1)? as usize, [0; 16]);
                self.fill(bytes.get_mut(..length).context(DAMAGED)?)?;
                let unused_bits = (128 - 8 * length.max(1)) as u32;
                Object::Integer(i128::from_le_bytes(bytes) << unused_bits >> unused_bits)
            }
            b'G' => self.unsigned(8).map(|_| Object::Float)?,
            // SHORT_BINUNICODE and BINUNICODE, and Python 2's SHORT_BINSTRING and BINSTRING
            0x8c | b'U' => Object::Text(self.text(1)?),
            b'X' | b'T' => Object::Text(self.text(4)?),
            b')' | b']' => Object::Sequence(Vec::new()),
            b't' => Object::Sequence(self.pop_to_mark()?),
            // TUPLE1 to TUPLE3
            0x85..=0x87 => Object::Sequence(self.pop_last((code - 0x84).into())?),
            b'}' => Object::Dict(Vec::new()),
            // GLOBAL and STACK_GLOBAL
            b'c' => Object::Global(Global::find(&self.line()?, &self.line()?)?),
            0x93 => match self.pop_two()? {
                [Object::Text(module), Object::Text(name)] => Object::Global(Global::find(module, name)?),
                _ => bail!(DAMAGED),
            },
            // BINPERSID and REDUCE
            b'Q' => Object::Persistent(self.pop()?),
            b'R' => {
                let arguments = *self.stack.last().context(DAMAGED)?;
                match self.pop_two()? {
                    [Object::Global(Global::OrderedDict), Object::Sequence(items)] if items.is_empty() => {
                        Object::Dict(Vec::new())
                    }
                    [Object::Global(function), Object::Sequence(_)] => Object::Call(*function, arguments),
                    _ => bail!(DAMAGED),
                }
            }
            _ => bail!("{DAMAGED}, or holds more than plain tensors: it has the instruction {code:#04x}"),
        })
    }

    fn top(&mut self) -> Result<&mut Object> {
        Ok(&mut self.objects[self.stack.last().context(DAMAGED)?.0 as usize])
    }

    fn pop(&mut self) -> Result<Id> {
        Ok(self.pop_last(1)?[0])
    }

    fn pop_two(&mut self) -> Result<[&Object; 2]> {
        let ids = self.pop_last(2)?;
        Ok([ids[0], ids[1]].map(|id| &self.objects[id.0 as usize]))
    }

    /// Nothing is taken from below a mark, so a mark is never above the top of the stack.
    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let start = self.stack.len().checked_sub(count).filter(|start| *start >= floor).context(DAMAGED)?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let start = self.marks.pop().context(DAMAGED)?;
        Ok(self.stack.drain(start..).collect())
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.input.read_exact(buffer).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof if self.input.limit() == 0 => anyhow!("its pickle has over {MAX_BYTES} bytes"),
            ErrorKind::UnexpectedEof => anyhow!("it is truncated: its pickle has no end"),
            _ => error.into(),
        })
    }

    fn unsigned(&mut self, length: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..length])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn text(&mut self, prefix_bytes: usize) -> Result<String> {
        let length = self.unsigned(prefix_bytes)?;
        ensure!(length <= MAX_TEXT_BYTES, "its pickle has a name of {length} bytes, and the limit is {MAX_TEXT_BYTES}");
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).ok().context(DAMAGED)
    }

    fn line(&mut self) -> Result<String> {
        let mut bytes = Vec::new();
        for _ in 0..MAX_TEXT_BYTES {
            match self.unsigned(1)? as u8 {
                b'\n' => return String::from_utf8(bytes).ok().context(DAMAGED),
                byte => bytes.push(byte),
            }
        }
        bail!(DAMAGED)
    }
}
