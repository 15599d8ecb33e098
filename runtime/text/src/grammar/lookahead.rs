//! Rewrites the patterns with lookahead that pydantic and zod generate, since llguidance's regexes have none.

/// Each of zod's, and patterns that together accept only strings that it accepts.
const ZOD: [(&str, &[&str]); 4] = [
    (
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        &[r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"],
    ),
    (
        r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
        &[r"^P(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$", "[WYMDHS]$"],
    ),
    (
        r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$",
        &[
            r"^[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?(\.[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?)*$",
            "^.{1,253}$",
        ],
    ),
    (
        r"^(?=[\s\S]*[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3])[\p{Extended_Pictographic}\p{Emoji_Component}]+$",
        &[r"^[\p{Extended_Pictographic}\p{Regional_Indicator}][\p{Extended_Pictographic}\p{Emoji_Component}]*$"],
    ),
];

/// pydantic's pattern for a `Decimal` starts by asking for a digit somewhere.
const DECIMAL: &str = r"^(?!^[-+.]*$)[+-]?0*";

/// Patterns that a string must all match in place of `pattern`, if that is a known one.
pub fn without_lookahead(pattern: &str) -> Option<Vec<String>> {
    match ZOD.iter().find(|(known, _)| *known == pattern) {
        Some((_, patterns)) => Some(patterns.iter().map(|pattern| pattern.to_string()).collect()),
        None => decimal(&pattern.strip_prefix(DECIMAL)?.replace('$', "")),
    }
}

/// With `max_digits`, a second lookahead limits the length.
fn decimal(digits: &str) -> Option<Vec<String>> {
    let whole = |digits: &str| format!("^[+-]?0*{digits}$");
    let Some((before, rest)) = digits.split_once("(?=") else { return Some(vec![whole(digits), r"\d".into()]) };
    let (length, after) = rest.split_once(')')?;
    Some(vec![whole(&[before, after].concat()), whole(length), r"\d".into()])
}
