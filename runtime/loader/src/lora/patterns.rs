//! The ways in which PEFT's config names modules.

use anyhow::{Context, Result, ensure};
use fancy_regex::{Regex, RegexBuilder};

/// A config is not trusted to be quick to match, or small once compiled.
const MAX_REGEXES: usize = 128;
/// For the text of all regular expressions of one option.
const MAX_TEXT_BYTES: usize = 4 << 10;
/// For each automaton, of which one expression can have hundreds.
const MAX_REGEX_BYTES: usize = 256 << 10;
const MAX_BACKTRACKING: usize = 100_000;

pub enum Pattern {
    /// The whole name, or all that follows one of its dots.
    Suffix(String),
    Regex(Regex),
}

impl Pattern {
    /// As Python's `re.fullmatch`.
    pub fn whole(regex: &str) -> Result<Self> {
        ensure!(regex.len() <= MAX_TEXT_BYTES, "its regular expression has over {MAX_TEXT_BYTES} bytes");
        let mut builder = RegexBuilder::new(&format!("^(?:{regex})$"));
        let built = builder.backtrack_limit(MAX_BACKTRACKING).delegate_size_limit(MAX_REGEX_BYTES).build();
        built.map(Self::Regex).with_context(|| format!("{regex:?} is not a regular expression that can be used"))
    }

    pub fn matches(&self, module: &str) -> Result<bool> {
        match self {
            Self::Suffix(end) => {
                Ok(module.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.')))
            }
            Self::Regex(regex) => regex.is_match(module).with_context(|| format!("{regex} takes too long to match")),
        }
    }
}

/// `rank_pattern` or `alpha_pattern`. The first key that matches the end of a name counts.
pub struct PatternMap<T>(Vec<(Pattern, T)>);

impl<T: Copy> PatternMap<T> {
    pub fn new<'a>(entries: impl Iterator<Item = Result<(&'a str, T)>>) -> Result<Self> {
        let (mut all, mut regexes, mut bytes) = (Vec::new(), 0, 0);
        for entry in entries {
            let (key, value) = entry?;
            // Some configs name every module, and so many regular expressions would be slow.
            if key.chars().all(|letter| letter.is_ascii_alphanumeric() || "._".contains(letter)) {
                all.push((Pattern::Suffix(key.to_owned()), value));
                continue;
            }
            (regexes, bytes) = (regexes + 1, bytes + key.len());
            ensure!(bytes <= MAX_TEXT_BYTES, "its regular expressions have over {MAX_TEXT_BYTES} bytes");
            ensure!(regexes <= MAX_REGEXES, "it has more than {MAX_REGEXES} regular expressions");
            all.push((Pattern::whole(&format!(r"(.*\.)?({key})"))?, value));
        }
        Ok(Self(all))
    }

    pub fn get(&self, module: &str) -> Result<Option<T>> {
        for (pattern, value) in &self.0 {
            if pattern.matches(module)? {
                return Ok(Some(*value));
            }
        }
        Ok(None)
    }

    pub fn values(&self) -> impl Iterator<Item = T> {
        self.0.iter().map(|(_, value)| *value)
    }
}
