//! Splits a command line into flags with their values, as vLLM's parser does.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub enum Arity {
    Switch,
    One,
    /// All words up to the next flag.
    List,
    /// The same, but a later word must be `NAME=VALUE` or JSON, so that the model can follow.
    Pairs,
}

/// A flag with its values, from the command line, a variable or a file.
#[derive(Clone)]
pub struct Setting {
    /// What the user called it, for messages.
    pub origin: String,
    pub flag: String,
    pub values: Vec<OsString>,
}

impl Setting {
    /// Underscores in `name` stand for dashes, and `--flag.key VALUE` for `--flag '{"key": VALUE}'`.
    pub fn new(name: &str, values: Vec<OsString>) -> Self {
        let values = match name.split_once('.') {
            Some((_, keys)) => values.iter().map(|value| nested(keys, &value.to_string_lossy())).collect(),
            None => values,
        };
        Self { origin: name.to_owned(), flag: flag_of(name), values }
    }

    /// The first value, or nothing.
    pub fn text(&self) -> &str {
        self.values.first().and_then(|value| value.to_str()).unwrap_or_default()
    }

    /// Our flag, for clap.
    pub fn words(&self) -> Vec<OsString> {
        let with_value = |value: &OsString| OsString::from_iter([self.flag.as_ref(), "=".as_ref(), value.as_os_str()]);
        if self.values.is_empty() { vec![(&self.flag).into()] } else { self.values.iter().map(with_value).collect() }
    }
}

/// The flags, and the positional arguments.
pub fn split(words: &[OsString], arity: impl Fn(&str) -> Arity) -> (Vec<Setting>, Vec<OsString>) {
    let (mut settings, mut positionals) = (Vec::new(), Vec::new());
    let mut words = words.iter().cloned().peekable();
    while let Some(word) = words.next() {
        if word == "--" {
            positionals.extend(&mut words);
        } else if !is_flag(&word) {
            positionals.push(word);
        } else if let Some(at) = word.as_bytes().iter().position(|byte| *byte == b'=') {
            let (name, value) = (&word.as_bytes()[..at], OsStr::from_bytes(&word.as_bytes()[at + 1..]));
            settings.push(Setting::new(&String::from_utf8_lossy(name), vec![value.to_owned()]));
        } else {
            let name = word.to_string_lossy();
            let arity = arity(&flag_of(&name));
            let most = match arity {
                Arity::Switch => 0,
                Arity::One => 1,
                Arity::List | Arity::Pairs => usize::MAX,
            };
            let is_pair = |word: &OsStr| word.as_bytes().contains(&b'=') || word.as_bytes().starts_with(b"{");
            let is_value =
                |index, word: &OsStr| !is_flag(word) && (index == 0 || arity != Arity::Pairs || is_pair(word));
            let values = (0..most).map_while(|index| words.next_if(|word| is_value(index, word)));
            settings.push(Setting::new(&name, values.collect()));
        }
    }
    (settings, positionals)
}

fn flag_of(name: &str) -> String {
    name.split('.').next().unwrap_or_default().replace('_', "-")
}

/// A negative number is not one.
fn is_flag(word: &OsStr) -> bool {
    matches!(word.as_bytes(), [b'-', next, ..] if !next.is_ascii_digit())
}

fn nested(keys: &str, value: &str) -> OsString {
    let value = serde_json::from_str(value).unwrap_or_else(|_| Value::from(value));
    keys.rsplit('.').fold(value, |inner, key| json!({key: inner})).to_string().into()
}
