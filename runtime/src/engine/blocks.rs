/// The free blocks of the KV cache.
///
/// Returned blocks are used again before new ones, so on the CPU untouched pages stay untouched.
pub struct Blocks {
    returned: Vec<u32>,
    never_used: std::ops::Range<u32>,
}

impl Blocks {
    pub fn new(count: u32) -> Self {
        Self { returned: Vec::new(), never_used: 0..count }
    }

    pub fn free(&self) -> usize {
        self.returned.len() + self.never_used.len()
    }

    /// Extends `table` to `length` blocks, unless too few are free.
    pub fn grow(&mut self, table: &mut Vec<u32>, length: usize) -> bool {
        let wanted = length.saturating_sub(table.len());
        let enough = wanted <= self.free();
        if enough {
            table.extend(std::iter::from_fn(|| self.returned.pop().or_else(|| self.never_used.next())).take(wanted));
        }
        enough
    }

    pub fn release(&mut self, table: &mut Vec<u32>) {
        self.returned.extend(table.drain(..).rev());
    }
}
