//! Splits an output into blocks of one kind each: Anthropic's content blocks, and the output items of a response.

use shardwright_text::Delta;

use crate::ids;

#[derive(Clone, PartialEq)]
pub enum BlockKind {
    Reasoning,
    Text,
    /// Its text is the arguments.
    Call {
        id: String,
        name: String,
    },
}

pub struct Block {
    pub kind: BlockKind,
    pub text: String,
}

pub enum BlockEvent {
    Start(BlockKind),
    More(BlockKind, String),
    /// The block is whole. `is_last` if the output ends with it.
    Stop {
        block: Block,
        is_last: bool,
    },
}

#[derive(Default)]
pub struct Blocks {
    open: Option<Block>,
    pub has_calls: bool,
}

impl Blocks {
    pub fn push(&mut self, deltas: Vec<Delta>, is_last: bool) -> Vec<BlockEvent> {
        let mut events = Vec::new();
        for delta in deltas {
            let (kind, text) = match delta {
                Delta::Reasoning(text) => (Some(BlockKind::Reasoning), text),
                Delta::Content(text) => (Some(BlockKind::Text), text),
                Delta::Call(name) => (Some(BlockKind::Call { id: ids::of_call(), name }), String::new()),
                Delta::Arguments(text) => (None, text),
            };
            if let Some(kind) = kind.filter(|kind| self.open.as_ref().is_none_or(|open| open.kind != *kind)) {
                self.has_calls |= matches!(kind, BlockKind::Call { .. });
                let closed = self.open.replace(Block { kind: kind.clone(), text: String::new() });
                events.extend(closed.map(|block| BlockEvent::Stop { block, is_last: false }));
                events.push(BlockEvent::Start(kind));
            }
            if let Some(open) = self.open.as_mut().filter(|_| !text.is_empty()) {
                open.text += &text;
                events.push(BlockEvent::More(open.kind.clone(), text));
            }
        }
        events.extend(self.open.take_if(|_| is_last).map(|block| BlockEvent::Stop { block, is_last }));
        events
    }
}
