//! What the parser emits.

/// None holds an empty string.
#[derive(Clone, Debug, PartialEq)]
pub enum Delta {
    Reasoning(String),
    Content(String),
    /// The start of a call to the function with this name.
    Call(String),
    /// More of the JSON arguments of the latest call.
    Arguments(String),
}

impl Delta {
    /// Joins it to the last delta, if it continues that. It is left out if it is empty.
    pub fn append_to(self, deltas: &mut Vec<Self>) {
        match (deltas.last_mut(), self) {
            (_, Self::Reasoning(text) | Self::Content(text) | Self::Arguments(text)) if text.is_empty() => {}
            (Some(Self::Reasoning(text)), Self::Reasoning(more))
            | (Some(Self::Content(text)), Self::Content(more))
            | (Some(Self::Arguments(text)), Self::Arguments(more)) => *text += &more,
            (_, delta) => deltas.push(delta),
        }
    }
}
