//! Instructions through which the lanes of a warp pass values to each other.

use super::error::unsupported;
use super::{Decoded, Decoder};
use crate::exec::{Action, Exchange, LANES, Mask};

/// What a lane receives from one that takes no part. The manual leaves it undefined; this is a NaN.
const ABSENT: u64 = u64::MAX;

#[derive(Clone, Copy)]
enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

impl Shuffle {
    /// The lane to read, unless it is out of range. `bounds` packs a clamp value and a segment mask.
    #[inline(always)]
    fn source(self, lane: usize, operand: u64, bounds: u64) -> Option<usize> {
        let (operand, clamp, segment) = (operand as usize & 31, bounds as usize & 31, (bounds >> 8) as usize & 31);
        let limit = lane & segment | clamp & !segment;
        match self {
            Self::Up => lane.checked_sub(operand).filter(|&source| source >= limit),
            Self::Down => Some(lane + operand).filter(|&source| source <= limit),
            Self::Butterfly => Some(lane ^ operand).filter(|&source| source <= limit),
            Self::Index => Some(lane & segment | operand & !segment).filter(|&source| source <= limit),
        }
    }
}

pub fn shuffle(d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["sync", "b32"])?;
    let modes = [("up", Shuffle::Up), ("down", Shuffle::Down), ("bfly", Shuffle::Butterfly), ("idx", Shuffle::Index)];
    let Some(mode) = d.choice(&modes) else { return unsupported() };
    let (destination, found) = d.destination_pair()?;
    let (offer, operand, bounds, members) = (d.source()?, d.source()?, d.source()?, d.source()?);
    Ok(Action::Exchange(Exchange::new(members, offer, move |registers, lanes, offers, present| {
        let (operands, bounds, members) = (&registers[operand], &registers[bounds], &registers[members]);
        let (mut values, mut in_range) = ([0; LANES], [0; LANES]);
        for lane in 0..LANES {
            let source = mode.source(lane, operands[lane], bounds[lane]);
            in_range[lane] = source.is_some().into();
            let source = source.unwrap_or(lane) % LANES;
            values[lane] = if (present & members[lane] as Mask) >> source & 1 == 1 { offers[source] } else { ABSENT };
        }
        registers.write(destination, lanes, &values);
        registers.write(found, lanes, &in_range);
    })))
}

pub fn vote(d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["sync"])?;
    let tally: fn(Mask, Mask) -> u64 = match (d.one_of(&["all", "any", "uni", "ballot"]), d.one_of(&["pred", "b32"])) {
        (Some("all"), Some("pred")) => |ayes, voters| (ayes == voters).into(),
        (Some("any"), Some("pred")) => |ayes, _| (ayes != 0).into(),
        (Some("uni"), Some("pred")) => |ayes, voters| (ayes == 0 || ayes == voters).into(),
        (Some("ballot"), Some("b32")) => |ayes, _| ayes.into(),
        _ => return unsupported(),
    };
    let (destination, opinion, members) = (d.destination()?, d.predicate()?, d.source()?);
    Ok(Action::Exchange(Exchange::new(members, opinion.register, move |registers, lanes, offers, present| {
        let ayes = opinion.holds_in(offers);
        let results = registers[members].map(|members| {
            let voters = members as Mask & present;
            tally(ayes & voters, voters)
        });
        registers.write(destination, lanes, &results);
    })))
}
