//! Chat templates, rendered as transformers renders them.
//!
//! transformers runs Jinja on Python's values. We run minijinja, and the child modules make up the difference.

mod arguments;
mod filters;
mod format;
mod json;
mod methods;
mod objects;
mod operators;
mod repr;
mod rewrite;
mod strings;

use std::collections::BTreeSet;
use std::fmt::Write;

use anyhow::{Context, Result, bail};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};
use shardwright_engine::{MemoryError, Reservation, Scratch};

use self::arguments::invalid;
pub use self::json::dumps;
pub use self::strings::is_space;

const NAME: &str = "chat";
/// The instructions that one rendering may take. In most templates a message takes about a hundred. Some
/// are quadratic, and reach this in a tool loop: DeepSeek V3.2's at 800 steps, Gemma 4's at 1,200 and gpt-oss's at 1,500.
const FUEL: u64 = 20_000_000;

#[derive(Clone)]
pub struct ChatTemplate {
    jinja: Environment<'static>,
    /// The variables that the template reads without having set them.
    variables: BTreeSet<String>,
}

impl ChatTemplate {
    /// `special_tokens` are by name, such as `bos_token`.
    pub fn new(source: &str, special_tokens: &Map<String, Value>) -> Result<Self> {
        let mut jinja = Environment::new();
        jinja.set_fuel(Some(FUEL));
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_formatter(|output, _, value| Ok(output.write_str(&repr::str(value)?)?));
        jinja.set_unknown_method_callback(methods::call);
        jinja.add_function("raise_exception", |message: &minijinja::Value| Err::<(), _>(invalid(repr::str(message)?)));
        jinja.add_function("strftime_now", strftime_now);
        filters::register(&mut jinja);
        operators::register(&mut jinja);
        for (name, token) in special_tokens {
            jinja.add_global(name.clone(), minijinja::Value::from_serialize(token));
        }
        let (source, variables) = rewrite::rewrite(source, NAME).context("the chat template is not valid")?;
        jinja.add_template_owned(NAME, source).context("the chat template is not valid")?;
        Ok(Self { jinja, variables })
    }

    /// The same template with another limit on instructions.
    pub fn with_fuel(mut self, fuel: u64) -> Self {
        self.jinja.set_fuel(Some(fuel));
        self
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.variables.contains(variable)
    }

    pub fn render(&self, variables: &Map<String, Value>, memory: &Reservation) -> Result<String> {
        let mut output = Output { text: Vec::new(), memory: memory.scratch(0)?, failure: None };
        let rendered = self.jinja.get_template(NAME)?.render_captured_to(variables, &mut output).map(drop);
        match (rendered, output.failure) {
            (_, Some(failure)) => Err(failure.into()),
            (Err(error), _) if error.kind() == ErrorKind::OutOfFuel => {
                bail!("the chat template exceeds the limit of {} instructions", self.jinja.fuel().unwrap_or(FUEL))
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

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("bad time format {format}")))?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};
    use shardwright_engine::MemoryBudget;

    use super::ChatTemplate;

    fn render(source: &str) -> Result<String, String> {
        let template = ChatTemplate::new(source, json!({"bos_token": "<s>"}).as_object().unwrap()).unwrap();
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
        let reads = |source| ChatTemplate::new(source, &Map::new()).unwrap().reads("tools");
        assert!(reads("{% if not tools is defined %}{% set tools = none %}{% endif %}{{ tools }}"));
        assert!(reads("{% if custom_tools is defined %}{% set tools = custom_tools %}{% endif %}{{ tools }}"));
        assert!(reads("{% set tools = tools | default([]) %}"));
        assert!(reads("{% macro f(tools) %}{% endmacro %}{{ tools[1:] }}"));
        assert!(!reads("{% macro f(tools) %}{{ tools }}{% endmacro %}{% for tools in a %}{{ tools }}{% endfor %}"));
        assert!(!reads("{% if a %}{% set tools = 1 %}{% else %}{% set tools = 2 %}{% endif %}{{ tools }}"));
        assert!(!reads("You have no tools. {{ messages }}"));
    }

    #[test]
    fn a_template_cannot_recurse_or_write_without_end() {
        let cases = [
            ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion limit"),
            ("{% for _ in range(99999) %}{{ messages }}{% endfor %}", "MiB of memory"),
            ("{{ messages | tojson(indent=9999999999) }}", "indent by up to 16"),
            ("{% set ns = namespace() %}{% set ns.a = ns %}{{ ns }}", "nested too deeply"),
            ("{% set ns = namespace() %}{% set ns.a = ns %}{{ ns | tojson }}", "nested too deeply"),
            ("{% set a = [] %}{{ a.append(a) }}", "only strings and numbers"),
            ("{{ '%.99999f' % 1.5 }}", "up to 1000"),
            ("{{ '{:99999999999}'.format(1) }}", "up to 1000"),
        ];
        for (source, cause) in cases {
            assert!(render(source).unwrap_err().contains(cause), "{source}");
        }
    }

    /// transformers' sandbox refuses this, but copies of Kimi K2's template do it.
    #[test]
    fn a_list_that_starts_empty_can_be_a_queue() {
        let source = "{% set a = [] %}{% for n in 'xyz' %}{% set _ = a.append(n) %}{% endfor %}";
        assert_eq!(render(&format!("{source}{{{{ a.pop(0) ~ a.pop() ~ a }}}}")).unwrap(), "xz['y']");
    }

    #[test]
    fn a_template_can_refuse_with_its_own_words() {
        assert!(render("{{ raise_exception('roles must alternate') }}").unwrap_err().contains("roles must alternate"));
    }
}
