//! The methods of Python's `str` that minijinja-contrib lacks, or in which it differs from Python.

use minijinja::{Error, ErrorKind, Value};

use super::arguments::{bind, invalid, limit, optional_integer, optional_string, string};
use super::format::braces;
use super::objects::tuple;

/// Python also counts the four ASCII separators as white space.
pub fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

pub fn call(text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    Ok(match method {
        "format" => braces(text, arguments)?.into(),
        "strip" | "lstrip" | "rstrip" => {
            let [letters] = bind(arguments, ["chars"])?;
            let letters = optional_string(&letters)?;
            let is_stripped = |letter| letters.map_or(is_space(letter), |letters| letters.contains(letter));
            let text = if method == "rstrip" { text } else { text.trim_start_matches(is_stripped) };
            if method == "lstrip" { text } else { text.trim_end_matches(is_stripped) }.into()
        }
        "split" | "rsplit" => {
            let [separator, most] = bind(arguments, ["sep", "maxsplit"])?;
            split(text, optional_string(&separator)?, limit(&most)?, method == "rsplit")?.into_iter().collect()
        }
        "splitlines" => {
            let [keep_ends] = bind(arguments, ["keepends"])?;
            lines(text).map(|(line, whole)| if keep_ends.is_true() { whole } else { line }).collect()
        }
        "partition" | "rpartition" => {
            let [separator] = bind(arguments, ["sep"])?;
            let separator = string(&separator)?;
            let (found, otherwise) = match method {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            tuple(found.map_or(otherwise, |(before, after)| [before, separator, after]).map(Value::from))
        }
        "removeprefix" => text.strip_prefix(string(&bind(arguments, ["prefix"])?[0])?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(string(&bind(arguments, ["suffix"])?[0])?).unwrap_or(text).into(),
        "count" | "find" | "rfind" | "index" | "rindex" => search(text, method, arguments)?,
        "title" => {
            let mut in_word = false;
            let letters = text.chars().map(|letter| {
                let was_in_word = std::mem::replace(&mut in_word, is_cased(letter));
                if was_in_word { letter.to_lowercase().to_string() } else { letter.to_uppercase().to_string() }
            });
            letters.collect::<String>().into()
        }
        "islower" => (text.contains(char::is_lowercase) && !text.contains(char::is_uppercase)).into(),
        "isupper" => (text.contains(char::is_uppercase) && !text.contains(char::is_lowercase)).into(),
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        "isalpha" | "isalnum" | "isdigit" | "isnumeric" if text.is_empty() => false.into(),
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}

fn is_cased(letter: char) -> bool {
    letter.is_lowercase() || letter.is_uppercase()
}

/// Each line, without and with its ending.
pub fn lines(mut text: &str) -> impl Iterator<Item = (&str, &str)> {
    let is_ending = |letter| matches!(letter, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        let (line, rest) = text.split_at(text.find(is_ending).unwrap_or(text.len()));
        let ending = if rest.starts_with("\r\n") { 2 } else { rest.chars().next().map_or(0, char::len_utf8) };
        let whole;
        (whole, text) = text.split_at(line.len() + ending);
        (!whole.is_empty()).then_some((line, whole))
    })
}

fn split<'a>(text: &'a str, separator: Option<&str>, most: usize, from_end: bool) -> Result<Vec<&'a str>, Error> {
    let mut parts = match separator {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if from_end => text.rsplitn(most.saturating_add(1), separator).collect(),
        Some(separator) => text.splitn(most.saturating_add(1), separator).collect(),
        None => {
            let (mut words, mut rest) = (Vec::new(), text);
            loop {
                rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
                let cut = match from_end {
                    true => rest.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
                    false => rest.split_once(is_space),
                };
                let Some((word, others)) = cut.filter(|_| words.len() < most) else { break };
                words.push(word);
                rest = others;
            }
            words.extend((!rest.is_empty()).then_some(rest));
            words
        }
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

/// Positions are in characters, as slices take them.
fn search(text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [part, start, end] = bind(arguments, ["sub", "start", "end"])?;
    let offset = |position: i64| {
        let mut offsets = text.char_indices().map(|(offset, _)| offset);
        let distance = position.unsigned_abs() as usize;
        if position < 0 {
            offsets.nth_back(distance - 1).unwrap_or(0)
        } else {
            offsets.nth(distance).unwrap_or(text.len())
        }
    };
    let (start, end) =
        (optional_integer(&start)?.map_or(0, offset), optional_integer(&end)?.map_or(text.len(), offset));
    let (part, within) = (string(&part)?, text.get(start..end));
    let found = match method {
        "count" => return Ok(within.map_or(0, |within| within.matches(part).count()).into()),
        "find" | "index" => within.and_then(|within| within.find(part)),
        _ => within.and_then(|within| within.rfind(part)),
    };
    match found {
        Some(offset) => Ok(text[..start + offset].chars().count().into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("substring not found")),
    }
}
