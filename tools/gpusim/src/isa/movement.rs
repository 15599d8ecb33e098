//! Moves, loads and stores.

use super::error::unsupported;
use super::lanewise::lanewise;
use super::{Decoded, Decoder};
use crate::exec::{Action, Address, LANES, MAX_ACCESS, Memory, Payload, Register, window};
use crate::ptx::{Operand, Space, Type};
use crate::simd::vectorised;

/// These modifiers change nothing here, as warps run one at a time and there is no cache.
const HINTS: [&[&str]; 4] = [
    &["weak", "volatile"],
    &["ca", "cg", "cs", "lu", "cv", "wb", "wt"],
    &["L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate"],
    PREFETCH_SIZES,
];
pub const PREFETCH_SIZES: &[&str] = &["L2::64B", "L2::128B", "L2::256B"];

pub fn mov(d: &mut Decoder) -> Decoded<Action> {
    match (d.ty()?, d.remaining()) {
        (Type::Bits(width @ 16..), [Operand::Vector(parts), _]) if matches!(parts.len(), 2 | 4) => {
            let (parts, whole) = (d.destinations(parts.len())?, d.source()?);
            let part_width = width as usize / parts.len();
            Ok(Action::compute(move |registers, lanes| {
                let whole = registers[whole];
                for (index, &part) in parts.iter().enumerate() {
                    let shift = (index * part_width) as u32;
                    registers.write(part, lanes, &whole.map(|bits| bits.wrapping_shr(shift)));
                }
            }))
        }
        (Type::Bits(width @ 16..), [_, Operand::Vector(parts)]) => {
            match (d.destination()?, &d.sources(parts.len())?[..]) {
                (whole, &[a, b]) => Ok(pack(whole, [a, b], width / 2)),
                (whole, &[a, b, c, d]) => Ok(pack(whole, [a, b, c, d], width / 4)),
                _ => unsupported(),
            }
        }
        _ => d.unary(|a: u64| a),
    }
}

/// The first part takes the lowest bits.
fn pack<const N: usize>(whole: Register, parts: [Register; N], part_width: u32) -> Action {
    let cut = Type::Bits(part_width).extender();
    lanewise(whole, parts, move |parts| {
        parts.into_iter().rfold(0, |high: u64, part| high.wrapping_shl(part_width) | cut(part))
    })
}

pub fn convert_address(d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["u64"])?;
    let start = window(d.space());
    let shift = if d.flag("to") { start.wrapping_neg() } else { start };
    d.unary(move |address: u64| address.wrapping_add(shift))
}

/// The state space, the element type and the number of elements of a load or a store.
fn shape(d: &mut Decoder) -> Decoded<(Space, Type, usize)> {
    for hints in HINTS {
        d.one_of(hints);
    }
    let (space, ty, count) = (d.space(), d.ty()?, d.choice(&[("v2", 2), ("v4", 4)]).unwrap_or(1));
    if ty == Type::Pred || ty.size() * count > MAX_ACCESS { unsupported() } else { Ok((space, ty, count)) }
}

pub fn load(d: &mut Decoder) -> Decoded<Action> {
    let (space, ty, count) = shape(d)?;
    let is_unchanging = space == Space::Global && d.flag("nc");
    let names_parameter =
        matches!(d.remaining(), [_, Operand::Address(base, _)] if space == Space::Param && d.is_variable(base));
    let (destinations, address) = (d.destinations(count)?, d.address(space)?);
    Ok(match ty.size() {
        _ if names_parameter => load_parameter(destinations, address, ty),
        1 => load_elements::<1>(destinations, address, ty, is_unchanging),
        2 => load_elements::<2>(destinations, address, ty, is_unchanging),
        4 => load_elements::<4>(destinations, address, ty, is_unchanging),
        _ => load_elements::<8>(destinations, address, ty, is_unchanging),
    })
}

#[inline(always)]
fn little_endian(bytes: &[u8]) -> u64 {
    let mut wide = [0; 8];
    wide[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(wide)
}

fn load_elements<const SIZE: usize>(
    destinations: Vec<Register>,
    address: Address,
    ty: Type,
    is_unchanging: bool,
) -> Action {
    let (size, extend) = (SIZE * destinations.len(), ty.extender());
    Action::access(move |registers, memory, lanes| {
        vectorised(
            #[inline(always)]
            || {
                let mut payload = Payload::default();
                let load = if is_unchanging { Memory::load_global } else { Memory::load };
                load(memory, &address.resolve(registers, lanes, size)?, &mut payload)?;
                for (index, &destination) in destinations.iter().enumerate() {
                    let mut values = [0; LANES];
                    for (value, bytes) in values.iter_mut().zip(&payload) {
                        *value = extend(little_endian(&bytes.as_chunks::<SIZE>().0[index]));
                    }
                    registers.write(destination, lanes, &values);
                }
                Ok(())
            },
        )
    })
}

/// All lanes read the same parameter, so one read serves them. Short kernels do little else.
fn load_parameter(destinations: Vec<Register>, address: Address, ty: Type) -> Action {
    let (size, extend) = (ty.size() * destinations.len(), ty.extender());
    Action::access(move |registers, memory, lanes| {
        let first = lanes.trailing_zeros() as usize;
        let access = address.resolve(registers, 1 << first, size)?;
        access.check_within(memory.parameters.len())?;
        let bytes = &memory.parameters[access.addresses[first] as usize..];
        for (&destination, element) in destinations.iter().zip(bytes.chunks(ty.size())) {
            registers.write(destination, lanes, &[extend(little_endian(element)); LANES]);
        }
        Ok(())
    })
}

/// There is no cache to fill, and a prefetch cannot fault.
pub fn prefetch(d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["global", "L2"])?;
    d.address(Space::Global).map(|_| Action::compute(|_, _| {}))
}

pub fn store(d: &mut Decoder) -> Decoded<Action> {
    let (space, ty, count) = shape(d)?;
    let (address, sources) = (d.address(space)?, d.sources(count)?);
    Ok(match ty.size() {
        1 => store_elements::<1>(address, sources),
        2 => store_elements::<2>(address, sources),
        4 => store_elements::<4>(address, sources),
        _ => store_elements::<8>(address, sources),
    })
}

fn store_elements<const SIZE: usize>(address: Address, sources: Vec<Register>) -> Action {
    let size = SIZE * sources.len();
    Action::access(move |registers, memory, lanes| {
        let mut payload = Payload::default();
        for (index, &source) in sources.iter().enumerate() {
            for (bytes, value) in payload.iter_mut().zip(&registers[source]) {
                bytes.as_chunks_mut::<SIZE>().0[index].copy_from_slice(&value.to_le_bytes()[..SIZE]);
            }
        }
        memory.store(&address.resolve(registers, lanes, size)?, SIZE, &payload)
    })
}
