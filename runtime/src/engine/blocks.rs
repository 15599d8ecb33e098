use std::collections::HashMap;
use std::ops::Range;

/// Who holds the blocks of the KV cache. Tables may share blocks, and copy one before they write to it.
///
/// Returned blocks are used again before new ones, so on the CPU untouched pages stay untouched.
pub struct Blocks {
    returned: Vec<u32>,
    never_used: Range<u32>,
    /// For each shared block, its holders beyond the first.
    sharers: HashMap<u32, u32>,
}

impl Blocks {
    pub fn new(count: u32) -> Self {
        Self { returned: Vec::new(), never_used: 0..count, sharers: HashMap::new() }
    }

    pub fn free(&self) -> usize {
        self.returned.len() + self.never_used.len()
    }

    /// Extends `table` to `length` blocks, unless too few are free.
    pub fn grow(&mut self, table: &mut Vec<u32>, length: usize) -> bool {
        let wanted = length.saturating_sub(table.len());
        let enough = wanted <= self.free();
        if enough {
            table.extend(std::iter::from_fn(|| self.take()).take(wanted));
        }
        enough
    }

    pub fn release(&mut self, table: &mut Vec<u32>) {
        table.drain(..).rev().for_each(|block| self.let_go(block));
    }

    fn take(&mut self) -> Option<u32> {
        self.returned.pop().or_else(|| self.never_used.next())
    }

    fn let_go(&mut self, block: u32) {
        match self.sharers.remove(&block) {
            None => self.returned.push(block),
            Some(1) => {}
            Some(others) => drop(self.sharers.insert(block, others - 1)),
        }
    }
}

#[cfg_attr(not(test), expect(dead_code, reason = "no kind of request shares a prefix yet"))]
impl Blocks {
    /// A second table over the same blocks.
    pub fn share(&mut self, table: &[u32]) -> Vec<u32> {
        table.iter().for_each(|block| *self.sharers.entry(*block).or_default() += 1);
        table.to_vec()
    }

    /// Makes a table's entry safe to write to, unless no block is free. Any copy that this needs goes
    /// into `copies`, as the `CopyBlocks` op takes them.
    pub fn make_private(&mut self, entry: &mut u32, copies: &mut Vec<[u32; 2]>) -> bool {
        if self.sharers.contains_key(entry) {
            let Some(own) = self.take() else { return false };
            copies.push([*entry, own]);
            self.let_go(std::mem::replace(entry, own));
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::Blocks;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_write_never_shows_in_another_table_and_no_block_leaks(
            actions in prop::collection::vec((0..4, 0..4usize, 0..4usize), 0..80)
        ) {
            let (mut blocks, mut memory) = (Blocks::new(10), [0; 10]);
            // Each table, and what its owner believes its blocks hold.
            let mut owners: [(Vec<u32>, Vec<usize>); 4] = Default::default();
            for (stamp, (action, own, other)) in actions.into_iter().enumerate() {
                let (source, (table, contents)) = (owners[other].clone(), &mut owners[own]);
                match action {
                    0 if blocks.grow(table, contents.len() + 1) =>
                        contents.push(memory[table[contents.len()] as usize]),
                    1 if table.is_empty() => (*table, *contents) = (blocks.share(&source.0), source.1),
                    2 if other < table.len() => {
                        let mut copies = Vec::new();
                        if blocks.make_private(&mut table[other], &mut copies) {
                            copies.iter().for_each(|[from, to]| memory[*to as usize] = memory[*from as usize]);
                            prop_assert_eq!(memory[table[other] as usize], contents[other]);
                            (memory[table[other] as usize], contents[other]) = (stamp, stamp);
                        }
                    }
                    3 => {
                        blocks.release(table);
                        contents.clear();
                    }
                    _ => {}
                }
                for (table, contents) in &owners {
                    prop_assert!(table.iter().map(|block| &memory[*block as usize]).eq(contents));
                }
                let held: HashSet<_> = owners.iter().flat_map(|(table, _)| table).collect();
                prop_assert_eq!(held.len() + blocks.free(), 10);
            }
        }
    }
}
