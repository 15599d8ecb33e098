//! Chat templates, rendered as transformers renders them.

use std::fmt::Write;

use anyhow::{Context, Result, bail};
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};
use shardwright_engine::{MemoryError, Reservation, Scratch};

const NAME: &str = "chat";
/// The instructions that one rendering may take. A message takes about a hundred.
const FUEL: u64 = 20_000_000;
const MAX_INDENT: usize = 16;

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    pub fn new(source: &str, special_tokens: &[(&'static str, Option<&str>)]) -> Result<Self> {
        let mut jinja = Environment::new();
        jinja.set_fuel(Some(FUEL));
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| Err::<String, _>(refusal(message)));
        jinja.add_function("strftime_now", strftime_now);
        jinja.add_filter("tojson", to_json);
        // minijinja counts none as iterable, unlike Jinja. Templates use this test to check for tools.
        jinja.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        for (name, token) in special_tokens.iter().filter_map(|(name, token)| Some((*name, (*token)?))) {
            jinja.add_global(name, token);
        }
        // Jinja reads any line ending as a newline. The `generation` tags only mark the assistant's turns for training,
        // so they become `with` blocks, which do nothing.
        let source = source.replace("\r\n", "\n").replace(" endgeneration ", " endwith ");
        let source = source.replace("{% generation ", "{% with ").replace("{%- generation ", "{%- with ");
        jinja.add_template_owned(NAME, source).context("the chat template is not valid")?;
        Ok(Self(jinja))
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.0.get_template(NAME).is_ok_and(|template| template.undeclared_variables(false).contains(variable))
    }

    pub fn render(&self, variables: &Map<String, Value>, memory: &Reservation) -> Result<String> {
        let mut output = Output { text: Vec::new(), memory: memory.scratch(0)?, failure: None };
        let rendered = self.0.get_template(NAME)?.render_captured_to(variables, &mut output).map(drop);
        match (rendered, output.failure) {
            (_, Some(failure)) => Err(failure.into()),
            (Err(error), _) if error.kind() == ErrorKind::OutOfFuel => {
                bail!("the chat template exceeds the limit of {FUEL} instructions")
            }
            (Err(error), _) => bail!("the chat template refuses these messages: {error}"),
            (Ok(()), _) => Ok(String::from_utf8(output.text)?),
        }
    }
}

/// Reserves memory for the prompt as it is written.
struct Output {
    text: Vec<u8>,
    memory: Scratch,
    failure: Option<MemoryError>,
}

impl std::io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.memory.grow(bytes.len()).map_err(|error| std::io::Error::other(*self.failure.insert(error)))?;
        self.text.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| refusal(format!("bad time format {format}")))?;
    Ok(text)
}

/// `tojson` as transformers defines it, by Python's `json.dumps`. The built-in filter escapes HTML and omits spaces.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(refusal("tojson(ensure_ascii=true) is not supported".into()));
    }
    if indent > Some(MAX_INDENT) {
        return Err(refusal(format!("tojson may indent by up to {MAX_INDENT}")));
    }
    options.assert_all_used()?;
    // Newlines in strings are escaped, so each pretty-printed line is one item, indented by its depth.
    let pretty = serde_json::to_string_pretty(&value).map_err(|error| refusal(error.to_string()))?;
    let lines = pretty.lines().map(|line| (line.trim_start(), (line.len() - line.trim_start().len()) / 2));
    Ok(match indent {
        Some(width) => lines.map(|(item, depth)| " ".repeat(depth * width) + item).collect::<Vec<_>>().join("\n"),
        None => lines.flat_map(|(item, _)| [item, if item.ends_with(',') { " " } else { "" }]).collect(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shardwright_engine::MemoryBudget;

    use super::ChatTemplate;

    fn render(source: &str) -> Result<String, String> {
        let template = ChatTemplate::new(source, &[("bos_token", Some("<s>")), ("eos_token", None)]).unwrap();
        let messages = json!([{"role": "user", "content": " a<b,é "}]);
        let variables = json!({"messages": messages, "add_generation_prompt": true, "tools": null});
        let memory = MemoryBudget::new(1 << 20).reservation();
        template.render(variables.as_object().unwrap(), &memory).map_err(|error| error.to_string())
    }

    #[test]
    fn templates_see_what_transformers_gives_them() {
        let cases = [
            ("{{ bos_token }}{{ eos_token }}{{ messages[0].content.strip() }}", "<s>a<b,é"),
            ("  {% if add_generation_prompt and tools is none %}\r\nyes\r\n  {% endif %}\r\n", "yes\n"),
            ("{{ messages | tojson }}", r#"[{"role": "user", "content": " a<b,é "}]"#),
            ("{{ {'a': [1]} | tojson(indent=4) }}", "{\n    \"a\": [\n        1\n    ]\n}"),
            ("{{ 'a' if tools is iterable }}{{ 'b' if messages is iterable }}", "b"),
            ("{% generation %}x{% endgeneration %}", "x"),
            ("{{ strftime_now('%Y') | length }}", "4"),
        ];
        for (source, expected) in cases {
            assert_eq!(render(source).unwrap(), expected);
        }
    }

    #[test]
    fn a_template_that_gives_tools_a_default_reads_them() {
        let reads = |source| ChatTemplate::new(source, &[]).unwrap().reads("tools");
        assert!(reads("{% if not tools is defined %}{% set tools = none %}{% endif %}{{ tools }}"));
        assert!(reads("{% if custom_tools is defined %}{% set tools = custom_tools %}{% endif %}{{ tools }}"));
        assert!(!reads("You have no tools. {{ messages }}"));
    }

    #[test]
    fn a_template_cannot_recurse_or_write_without_end() {
        let cases = [
            ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion limit"),
            ("{% for _ in range(99999) %}{{ messages }}{% endfor %}", "MiB of memory"),
            ("{{ messages | tojson(indent=9999999999) }}", "indent by up to 16"),
        ];
        for (source, cause) in cases {
            assert!(render(source).unwrap_err().contains(cause), "{source}");
        }
    }

    #[test]
    fn a_template_can_refuse_with_its_own_words() {
        assert!(render("{{ raise_exception('roles must alternate') }}").unwrap_err().contains("roles must alternate"));
    }
}
