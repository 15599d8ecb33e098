use shardwright_kernels::SampleRequest;

/// One forward pass: some tokens of each of several sequences, side by side.
#[derive(Default)]
pub struct Step {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// For each token, where its sequence's blocks start in `tables`.
    pub table_starts: Vec<u32>,
    pub tables: Vec<u32>,
    /// The tokens after which another is drawn, and how.
    pub sampled_rows: Vec<u32>,
    pub draws: Vec<SampleRequest>,
}

impl Step {
    /// Adds tokens of one sequence, whose `blocks` must reach the last of them.
    pub fn push(&mut self, tokens: &[u32], first_position: usize, blocks: &[u32], draw: Option<SampleRequest>) {
        self.tokens.extend(tokens);
        self.positions.extend((first_position as u32..).take(tokens.len()));
        self.table_starts.resize(self.tokens.len(), self.tables.len() as u32);
        self.tables.extend(blocks);
        if let Some(draw) = draw {
            self.sampled_rows.push(self.tokens.len() as u32 - 1);
            self.draws.push(draw);
        }
    }
}
