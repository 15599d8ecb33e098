//! Python's two kinds of format strings: `'%s' % a` and `'{}'.format(a)`.
//!
//! minijinja pads and rounds. It is given one field at a time, so that values are first spelled as Python spells them.

use minijinja::{Error, FormatStyle, Value, format_filter};

use super::arguments::{invalid, split_named};
use super::objects::Tuple;
use super::repr::{repr, str};

/// Rust's formatting panics on a very large precision, and a very large width would use up the memory.
const MAX_WIDTH: usize = 1000;

pub fn percent(format: &str, arguments: &Value) -> Result<String, Error> {
    let tuple = arguments.downcast_object_ref::<Tuple>();
    let mut positional = tuple.map_or(std::slice::from_ref(arguments), |tuple| &tuple.0).iter();
    let (mut out, mut rest) = (String::new(), format);
    while let Some((text, field)) = rest.split_once('%') {
        out.push_str(text);
        let (name, field) = match field.strip_prefix('(').and_then(|field| field.split_once(')')) {
            Some((name, field)) => (Some(name), field),
            None => (None, field),
        };
        let end = field.find(|letter: char| letter.is_ascii_alphabetic() || letter == '%');
        let end = end.ok_or_else(|| invalid("a format string ends within a field"))?;
        let (flags, conversion) = (&field[..end], &field[end..=end]);
        rest = &field[end + 1..];
        if conversion == "%" {
            out.push('%');
            continue;
        }
        let value = match name {
            Some(name) => Some(arguments.get_attr(name)?).filter(|value| !value.is_undefined()),
            None => positional.next().cloned(),
        };
        let value = value.ok_or_else(missing)?;
        let (conversion, value) = match conversion {
            "s" => ("s", str(&value)?.into()),
            "r" => ("s", repr(&value)?.into()),
            "d" | "i" if value.is_number() && !value.is_integer() => ("d", (f64::try_from(value)? as i128).into()),
            _ => (conversion, value),
        };
        out.push_str(&format_field(FormatStyle::Printf, &format!("%{flags}{conversion}"), value)?);
    }
    if positional.len() > 0 && (tuple.is_some() || arguments.as_object().is_none()) {
        return Err(invalid("a format string has too many arguments"));
    }
    Ok(out + rest)
}

pub fn braces(format: &str, arguments: &[Value]) -> Result<String, Error> {
    let (positional, named) = split_named(arguments);
    let (mut out, mut rest, mut unnumbered) = (String::new(), format, positional.iter());
    while let Some(start) = rest.find(['{', '}']) {
        out.push_str(&rest[..start]);
        let (brace, after) = rest[start..].split_at(1);
        if let Some(after) = after.strip_prefix(brace) {
            out.push_str(brace);
            rest = after;
            continue;
        }
        let field = after.split_once('}').filter(|_| brace == "{");
        let (field, after) = field.ok_or_else(|| invalid("a format string has an unmatched brace"))?;
        rest = after;
        let (field, flags) = field.split_once(':').unwrap_or((field, ""));
        let (name, conversion) = field.split_once('!').unwrap_or((field, ""));
        let value = match name.parse::<usize>() {
            _ if name.is_empty() => unnumbered.next().cloned(),
            Ok(index) => positional.get(index).cloned(),
            Err(_) => named.and_then(|named| named.get_attr(name).ok()).filter(|value| !value.is_undefined()),
        };
        let value = value.ok_or_else(missing)?;
        let value = match conversion {
            "" if !flags.is_empty() => value,
            "" | "s" => str(&value)?.into(),
            "r" => repr(&value)?.into(),
            _ => return Err(invalid(format!("the conversion !{conversion} is not supported"))),
        };
        out.push_str(&format_field(FormatStyle::StrFormat, &format!("{{:{flags}}}"), value)?);
    }
    Ok(out + rest)
}

fn format_field(style: FormatStyle, field: &str, value: Value) -> Result<String, Error> {
    let mut numbers = field.split(|letter: char| !letter.is_ascii_digit()).filter(|number| !number.is_empty());
    if !numbers.all(|number| number.parse().is_ok_and(|number: usize| number <= MAX_WIDTH)) {
        return Err(invalid(format!("a format's width and precision may be up to {MAX_WIDTH}")));
    }
    let Some(text) = value.as_str().filter(|text| !text.is_ascii()) else {
        return format_filter(style, field, &[value]);
    };
    // minijinja counts bytes where Python counts characters, so it is given a byte for each character.
    let padded = format_filter(style, field, &["\0".repeat(text.chars().count()).into()])?;
    let mut letters = text.chars();
    Ok(padded.chars().map(|letter| if letter == '\0' { letters.next().unwrap_or(letter) } else { letter }).collect())
}

fn missing() -> Error {
    invalid("a format string lacks an argument")
}
