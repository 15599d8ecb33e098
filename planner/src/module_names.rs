//! Matches modules against the names, globs and regular expressions of a quantisation config.

use std::collections::BTreeMap;

use fancy_regex::{Regex, RegexBuilder};

/// The starts of names in checkpoints, each with ours. A multimodal model has its text model under another name.
const PREFIXES: [(&str, &str); 7] = [
    // Transformers 5.4 and 5.5 save Mistral 3 so.
    ("model.language_model.model.", "model."),
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head", "lm_head"),
    // A multimodal model that was saved without its head.
    ("language_model.", "model."),
    ("backbone.", "model."),
    ("", ""),
];
/// A config is not trusted to be quick to match.
const MAX_REGEXES: usize = 1024;
const MAX_REGEX_BYTES: usize = 1 << 20;
const MAX_BACKTRACKING: usize = 10_000;

/// One module, under all the names that a config may have for it.
pub struct Module {
    /// Ours comes first.
    own: Vec<String>,
    all: Vec<String>,
}

impl Module {
    /// `tensor` is the name of its weight. A `*` stands for each expert's number, and the first speaks for them all.
    pub fn of(tensor: &str) -> Self {
        let name = tensor.strip_suffix(".weight").unwrap_or(tensor);
        let mut own = vec![name.replace('*', "0")];
        // Transformers 5 stacks the experts in one module, and has the same names in every family.
        if let Some((experts, matrix)) = name.split_once(".*.") {
            let stacked = if matches!(matrix, "down_proj" | "w2") { "down_proj" } else { "gate_up_proj" };
            own.extend([experts.to_owned(), format!("{experts}.{stacked}")]);
        }
        let spelled =
            |(theirs, ours): (&str, &str), name: &String| Some(format!("{theirs}{}", name.strip_prefix(ours)?));
        let all =
            own.iter().flat_map(|name| PREFIXES.iter().filter_map(move |prefix| spelled(*prefix, name))).collect();
        Self { own, all }
    }

    pub fn name(&self) -> &str {
        &self.own[0]
    }
}

/// What a name in a list stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Matching {
    /// The module of exactly that name, as in compressed-tensors.
    Whole,
    /// Every module that has it between two dots of its name: `gate`, `model.layers.0` or `model.layers.*.self_attn`.
    Part,
}

/// A value for each of some modules.
pub struct ModuleMap<T> {
    matching: Matching,
    names: BTreeMap<String, T>,
    globs: Vec<(String, T)>,
    regexes: Vec<(Regex, T)>,
}

impl<T: Copy> ModuleMap<T> {
    pub fn new(matching: Matching) -> Self {
        Self { matching, names: BTreeMap::new(), globs: Vec::new(), regexes: Vec::new() }
    }

    /// The error says why `pattern` is no regular expression.
    pub fn insert(&mut self, pattern: &str, value: T) -> Result<(), String> {
        if is_regex(pattern) {
            if self.regexes.len() == MAX_REGEXES {
                return Err(format!("there are more than {MAX_REGEXES}"));
            }
            let regex = pattern.strip_prefix("re:").unwrap_or(pattern);
            // Python's `re.match` looks only at the start.
            let mut builder = RegexBuilder::new(&format!("^(?:{regex})"));
            let regex = builder.backtrack_limit(MAX_BACKTRACKING).delegate_size_limit(MAX_REGEX_BYTES).build();
            self.regexes.push((regex.map_err(|error| error.to_string())?, value));
            return Ok(());
        }
        let name = pattern.strip_suffix(".weight").unwrap_or(pattern).trim_matches('.');
        if name.contains('*') {
            self.globs.push((name.to_owned(), value));
        } else {
            self.names.insert(our_name(name), value);
        }
        Ok(())
    }

    /// A name counts before a pattern. The error is that of a regular expression that takes too long.
    pub fn get(&self, module: &Module) -> Result<Option<T>, String> {
        let named = |name: &String| match self.matching {
            Matching::Part if !self.names.is_empty() => parts(name).find_map(|part| self.names.get(part)),
            _ => self.names.get(name),
        };
        let globbed = || self.globs.iter().find(|(glob, _)| module.all.iter().any(|name| has_part(name, glob)));
        if let Some(value) = module.own.iter().find_map(named).or_else(|| globbed().map(|(_, value)| value)) {
            return Ok(Some(*value));
        }
        for (regex, value) in &self.regexes {
            for name in &module.all {
                if regex.is_match(name).map_err(|error| error.to_string())? {
                    return Ok(Some(*value));
                }
            }
        }
        Ok(None)
    }
}

/// Compressed-tensors marks one with `re:`. Transformers takes any entry of `modules_to_not_convert` for one.
pub fn is_regex(pattern: &str) -> bool {
    pattern.starts_with("re:") || pattern.starts_with(".*") || pattern.contains(['\\', '^', '$', '|', '(', '[', '+'])
}

/// The name that the planner has for a module or a tensor of a checkpoint.
pub fn our_name(name: &str) -> String {
    let renamed = PREFIXES.iter().find_map(|(theirs, ours)| Some(format!("{ours}{}", name.strip_prefix(theirs)?)));
    renamed.expect("the last prefix is empty")
}

/// Where the words of `name` start, and where they end.
fn borders(name: &str) -> (impl Iterator<Item = usize>, impl Iterator<Item = usize>) {
    let dots = || name.match_indices('.').map(|(index, _)| index);
    ([0].into_iter().chain(dots().map(|index| index + 1)), dots().chain([name.len()]))
}

/// Every run of whole words.
fn parts(name: &str) -> impl Iterator<Item = &str> {
    borders(name).0.flat_map(move |start| borders(&name[start..]).1.map(move |end| &name[start..start + end]))
}

/// Whether a run of whole words fits `glob`, in which a `*` stands for any text.
fn has_part(name: &str, glob: &str) -> bool {
    // This settles nearly all pairs, of which a long list makes hundreds of thousands.
    if !glob.split('*').all(|piece| name.contains(piece)) {
        return false;
    }
    let (first, rest) = glob.split_once('*').unwrap_or((glob, ""));
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    parts(name)
        .filter_map(|part| part.strip_prefix(first)?.strip_suffix(last))
        .any(|between| middle.split('*').try_fold(between, |text, piece| Some(text.split_once(piece)?.1)).is_some())
}
