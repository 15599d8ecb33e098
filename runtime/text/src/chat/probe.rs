//! Finds the adaptations that a template needs, by rendering sample conversations as the model loads.
//!
//! An adaptation is chosen only if the template refuses a sample or leaves part of it out, and shows all of it once it
//! is adapted. Other templates get conversations just as transformers gives them.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use shardwright_engine::MemoryBudget;

use super::adapt::Adaptation::{self, *};
use super::adapt::adapt;
use super::schema::Repair;
use super::spelling;
use super::variables::{takes_tools, variables};
use crate::parser::ToolFormat;
use crate::template::ChatTemplate;

/// Far more than the samples need, and little enough that a template with an endless loop still loads quickly.
const FUEL: u64 = 50_000;
const MEMORY: usize = 16 << 20;

// The samples' texts, which are looked for in the prompt.
const SYSTEM: &str = "sample_system";
const LATER: &str = "sample_later";
const QUESTION: &str = "sample_question";
const ANSWER: &str = "sample_answer";
const THOUGHTS: &str = "sample_thoughts";
const FUNCTION: &str = "function_name";
const PARAMETER: &str = "parameter_name";
const ARGUMENTS: [&str; 2] = ["value", "other_value"];
const RESULTS: [&str; 2] = ["sample_result", "sample_other_result"];

#[derive(Clone)]
pub struct Findings {
    pub adaptations: BTreeSet<Adaptation>,
    /// The format of inlined calls.
    pub format: ToolFormat,
    pub takes_later_system: bool,
    pub takes_repeated_user: bool,
}

/// `parsed` is the format that the user chose for the model's calls.
pub fn findings(template: &ChatTemplate, source: &str, parsed: Option<ToolFormat>) -> Findings {
    let (own, format) = (ToolFormat::of_template(source), parsed.unwrap_or(ToolFormat::Hermes));
    let mut probe = Probe { template: template.clone().with_fuel(FUEL), format, chosen: BTreeSet::new() };
    for_messages(&mut probe, source);
    for_tools(&mut probe, parsed.is_none() || parsed == own);
    if own == Some(ToolFormat::KimiK2) {
        for_kimi_ids(&mut probe);
    }
    for_turns_with_calls(&mut probe);
    for_reasoning(&mut probe, source);
    Findings {
        takes_later_system: takes_later_system(&probe),
        takes_repeated_user: probe.shows(&[question(), say("user", LATER)], &[], &[QUESTION, LATER]),
        adaptations: probe.chosen,
        format,
    }
}

/// Some templates keep only the last system message, or take one only where the user's would be.
fn takes_later_system(probe: &Probe) -> bool {
    let (first, answer, later) = (say("system", SYSTEM), say("assistant", ANSWER), say("system", LATER));
    probe.shows(&[first, question(), answer, later.clone(), question()], &[], &[SYSTEM, LATER])
        && probe.shows(&[question(), later], &[], &[QUESTION, LATER])
}

fn for_messages(probe: &mut Probe, source: &str) {
    probe.choose(&[question(), say("assistant", ANSWER), question()], &[], &[QUESTION, ANSWER], [[ContentAsParts]]);
    // Many templates print any role, though their models know only the usual ones.
    if !source.contains("developer") || !probe.shows(&[say("developer", SYSTEM), question()], &[], &[SYSTEM]) {
        probe.chosen.insert(DeveloperAsSystem);
    }
}

fn for_tools(probe: &mut Probe, parses_own_format: bool) {
    let without_calls = probe.chosen.clone();
    let forms = subsets(&[ArgumentsAsString, ShortIds, NameResults, NullContent]);
    let shows_calls = probe.choose(&[question(), calls(1), result(0)], &tools(), &[PARAMETER, RESULTS[0]], forms);
    if takes_tools(&probe.template) {
        let samples = [
            (Repair::Complete, [json!({"type": "function", "function": {"name": FUNCTION}})]),
            (Repair::Describe, tool_with(json!({"type": "string"}))),
            (Repair::DropNullType, tool_with(json!({"type": ["string", "null"]}))),
            (Repair::DefaultAsString, tool_with(json!({"type": "integer", "enum": [1], "default": 1}))),
            (Repair::AdditionalProperties, tool_with(json!({"type": "object"}))),
        ];
        for (repair, tools) in samples {
            probe.choose(&[question()], &tools, &[FUNCTION], [[Tools(repair)]]);
        }
        return;
    }
    let example = (shows_calls && parses_own_format).then(|| own_example(probe)).flatten().unwrap_or_else(|| {
        probe.chosen = without_calls;
        probe.chosen.insert(InlineCalls);
        spelling::example(probe.format)
    });
    let in_system = probe.shows(&[say("system", SYSTEM), question()], &[], &[SYSTEM]);
    probe.chosen.insert(DescribeTools { example, in_system });
}

/// Some of DeepSeek's templates follow the calls with a second turn, unless the content is null.
fn own_example(probe: &mut Probe) -> Option<String> {
    probe.example().or_else(|| {
        probe.chosen.insert(NullContent);
        probe.example()
    })
}

/// Kimi links a result to its call by an id that holds the function's name. Some templates make such ids for both, some
/// only for calls, and some print those that they are given.
fn for_kimi_ids(probe: &mut Probe) {
    let turns = [question(), calls(1), result(0), calls(1), result(0)];
    if !probe.shows(&turns, &tools(), &[&id(0)]) {
        return;
    }
    let restart_in_each_message = probe
        .render(&turns, &tools())
        .is_some_and(|prompt| prompt.matches(&format!("functions.{FUNCTION}:0")).count() > 1);
    probe.chosen.insert(KimiIds { restart_in_each_message });
}

fn for_turns_with_calls(probe: &mut Probe) {
    let two_calls = [question(), calls(2), result(0), result(1)];
    probe.choose(&two_calls, &tools(), &[ARGUMENTS[1], RESULTS[0], RESULTS[1]], [[OneCallPerMessage]]);
    let interrupted = [question(), calls(1), result(0), question()];
    probe.choose(&interrupted, &tools(), &[RESULTS[0]], [[ReplyToResults("")], [ReplyToResults(" ")]]);
    let mut with_text = [question(), calls(1), result(0)];
    with_text[1]["content"] = ANSWER.into();
    probe.choose(&with_text, &tools(), &[PARAMETER], [[NullContent]]);
}

/// The thoughts are in the current turn, because most templates drop earlier ones.
fn for_reasoning(probe: &mut Probe, source: &str) {
    let mut turn = [question(), calls(1), result(0)];
    turn[1]["reasoning"] = THOUGHTS.into();
    // The marker rules out a template that merely prints the list of parts.
    let as_part = source.contains("[THINK]").then_some([ReasoningAsPart]);
    probe.choose(&turn, &tools(), &[THOUGHTS], [[ReasoningAs("tool_plan")]].into_iter().chain(as_part));
    // Apriel's template reads this name, but only under a variable that the samples do not set.
    if source.contains("['thought']") {
        probe.chosen.insert(ReasoningAs("thought"));
    }
    turn[1]["content"] = ANSWER.into();
    probe.choose(&turn, &tools(), &[], [[ContentAsReasoning]]);
}

fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn question() -> Value {
    say("user", QUESTION)
}

fn tools() -> [Value; 1] {
    tool_with(json!({"type": "string", "description": "a"}))
}

fn tool_with(parameter: Value) -> [Value; 1] {
    let parameters = json!({"type": "object", "properties": {"a": parameter}});
    [json!({"type": "function", "function": {"name": FUNCTION, "description": "a", "parameters": parameters}})]
}

fn id(index: usize) -> String {
    format!("call_0123456789_{index}")
}

fn calls(count: usize) -> Value {
    let call = |(index, value)| {
        let function = json!({"name": FUNCTION, "arguments": {PARAMETER: value}});
        json!({"id": id(index), "type": "function", "function": function})
    };
    let calls = Vec::from_iter(ARGUMENTS.iter().enumerate().take(count).map(call));
    json!({"role": "assistant", "content": "", "tool_calls": calls})
}

fn result(index: usize) -> Value {
    json!({"role": "tool", "tool_call_id": id(index), "content": RESULTS[index]})
}

/// The smallest first.
fn subsets(all: &[Adaptation]) -> Vec<Vec<Adaptation>> {
    let subset =
        |bits: u32| all.iter().zip(0..).filter(move |(_, bit)| bits >> bit & 1 == 1).map(|(one, _)| one.clone());
    let mut subsets = Vec::from_iter((1..1 << all.len()).map(|bits| Vec::from_iter(subset(bits))));
    subsets.sort_by_key(Vec::len);
    subsets
}

struct Probe {
    template: ChatTemplate,
    format: ToolFormat,
    chosen: BTreeSet<Adaptation>,
}

impl Probe {
    /// `None` if the template refuses.
    fn render(&self, messages: &[Value], tools: &[Value]) -> Option<String> {
        let mut messages = messages.iter().filter_map(|message| message.as_object().cloned()).collect();
        let mut tools = tools.to_vec();
        adapt(&self.chosen, self.format, &mut messages, &mut tools).ok()?;
        let variables = variables(&self.template, messages, tools, false, Map::new()).ok()?;
        self.template.render(&variables, &MemoryBudget::new(MEMORY).reservation()).ok()
    }

    fn shows(&self, messages: &[Value], tools: &[Value], texts: &[&str]) -> bool {
        self.render(messages, tools).is_some_and(|prompt| texts.iter().all(|text| prompt.contains(text)))
    }

    /// Unless the prompt already has all `texts`, adopts the first candidate with which it does. False if none helps.
    fn choose(
        &mut self,
        messages: &[Value],
        tools: &[Value],
        texts: &[&str],
        candidates: impl IntoIterator<Item = impl IntoIterator<Item = Adaptation>>,
    ) -> bool {
        let before = self.chosen.clone();
        let mut candidates = candidates.into_iter();
        while !self.shows(messages, tools, texts) {
            self.chosen.clone_from(&before);
            let Some(candidate) = candidates.next() else { return false };
            self.chosen.extend(candidate);
        }
        true
    }

    /// A call in the template's own format: what it writes where an answer would be. `None` if that ends the turn.
    fn example(&self) -> Option<String> {
        let plain = self.render(&[question(), say("assistant", ANSWER)], &[])?;
        let (before, after) = plain.rsplit_once(ANSWER)?;
        // Some of DeepSeek's templates end the message only after a second call.
        let prompt = (1..=2)
            .find_map(|count| Some(self.render(&[question(), calls(count)], &[])?.strip_suffix(after)?.to_owned()))?;
        let shared = prompt.chars().zip(before.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
        let (example, end_of_turn) = (prompt[shared..].trim(), after.trim());
        (end_of_turn.is_empty() || !example.contains(end_of_turn)).then(|| example.to_owned())
    }
}
