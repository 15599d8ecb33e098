//! The table of the formats in which models write their thoughts, and wrap their answers. The names are those of vLLM's
//! `--reasoning-parser`.

use clap::ValueEnum;

/// A template is tried against the formats in this order, so `<think>` comes last.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ReasoningFormat {
    /// Thoughts stay in the content
    None,
    /// Apertus
    Apertus,
    /// Apriel
    Apriel,
    /// Command R7B, Command A and later
    #[value(alias = "cohere_command4")]
    CohereCommand3,
    /// Functionary v3.2, which has no thoughts but starts its answer with a recipient
    FunctionaryV32,
    /// Gemma 4
    Gemma4,
    /// Granite 3.2 and 3.3
    Granite,
    /// gpt-oss
    #[value(name = "openai_gptoss", alias = "harmony")]
    Harmony,
    /// Magistral and Ministral
    Mistral,
    /// Seed-OSS
    SeedOss,
    /// Between <think> tags, as DeepSeek, Qwen, GLM and most others write them
    #[value(name = "deepseek_r1", aliases = [
        "think", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2", "minimax_m2", "nemotron_v3", "olmo3",
        "qwen3", "step3", "step3p5",
    ])]
    Think,
}

/// The exact text that opens and closes a thought, and that comes before a constrained answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThoughtMarkers {
    pub start: &'static str,
    pub end: &'static str,
    pub answer_prefix: &'static str,
}

#[derive(Clone, Copy)]
pub(super) struct ReasoningSyntax {
    /// A chat template has this format if it contains all the strings of one of these sets.
    signs: &'static [&'static [&'static str]],
    /// The markers that open a thought. The first is the usual one.
    pub starts: &'static [&'static str],
    /// The markers that close a thought. The first is the usual one.
    pub ends: &'static [&'static str],
    /// The [patterns](super::input::Input::pattern) that are dropped from the start of an answer.
    pub answer_starts: &'static [&'static str],
    /// The patterns that are dropped from the rest of it.
    pub answer_ends: &'static [&'static str],
    answer_prefix: &'static str,
    /// The output is a series of messages, so a thought or an answer may be followed by another.
    pub has_messages: bool,
    /// The patterns that start a message to a tool.
    pub call_headers: &'static [&'static str],
}

const PLAIN: ReasoningSyntax = ReasoningSyntax {
    signs: &[],
    starts: &[],
    ends: &[],
    answer_starts: &[],
    answer_ends: &[],
    answer_prefix: "",
    has_messages: false,
    call_headers: &[],
};

/// What chat templates write last before the assistant's own text.
const ASSISTANT_HEADERS: [&str; 18] = [
    "<|im_start|>assistant",
    "<|start|>assistant",
    "<seed:bos>assistant",
    "<|turn>model",
    "<tool_response|>",
    "<｜Assistant｜>",
    "<|assistant|>",
    "<|assistant_start|>",
    "<|begin_assistant|>",
    "<|CHATBOT_TOKEN|>",
    "<|im_middle|>",
    "<|end_of_role|>",
    "<|end_header_id|>",
    "[/INST]",
    "[/TOOL_RESULTS]",
    "]~b]ai",
    "assistant:",
    "Assistant:",
];

impl ReasoningFormat {
    pub fn of_template(source: &str) -> Self {
        let has_all = |signs: &&[&str]| signs.iter().all(|sign| source.contains(sign));
        let mut formats = Self::value_variants().iter().copied();
        formats.find(|format| format.syntax().signs.iter().any(has_all)).unwrap_or(Self::None)
    }

    /// `None` if the format has no thoughts.
    pub fn markers(self) -> Option<ThoughtMarkers> {
        let ReasoningSyntax { starts, ends, answer_prefix, .. } = self.syntax();
        Some(ThoughtMarkers { start: starts.first()?, end: ends.first()?, answer_prefix })
    }

    /// Whether a rendered prompt ends inside a thought. Only what the template wrote after `last_message` counts, and
    /// that message itself if the assistant continues it.
    pub fn is_open_in(self, prompt: &str, last_message: &str, is_continued: bool) -> bool {
        let (syntax, message) = (self.syntax(), last_message.trim());
        // A template may have escaped the message. Then only the prompt's very end is known to be the template's.
        let (before, after) = prompt.rsplit_once(message).unwrap_or((prompt, ""));
        if is_continued {
            let was_open = syntax.starts.iter().any(|start| before.trim_end().ends_with(start));
            return syntax.is_open_after(message, was_open);
        }
        let turn_start = ASSISTANT_HEADERS.iter().filter_map(|header| Some(after.rfind(header)? + header.len())).max();
        syntax.ends_with_start(prompt) || turn_start.is_some_and(|start| syntax.is_open_after(&after[start..], false))
    }

    /// Whether the model writes a line break between this prompt and its thought, as GLM 4.5 does.
    pub fn follows_line_break(self, prompt: &str) -> bool {
        self == Self::Think && prompt.ends_with("<|assistant|>")
    }

    pub(super) fn syntax(self) -> ReasoningSyntax {
        match self {
            Self::None => PLAIN,
            Self::Apertus => ReasoningSyntax {
                signs: &[&["<|inner_prefix|>"]],
                starts: &["<|inner_prefix|>"],
                ends: &["<|inner_suffix|>"],
                ..PLAIN
            },
            Self::Apriel => ReasoningSyntax {
                signs: &[&["[BEGIN FINAL RESPONSE]"]],
                starts: &["Here are my reasoning steps:", "<thinking>"],
                ends: &["[BEGIN FINAL RESPONSE]", "</thinking>"],
                answer_starts: &["[BEGIN FINAL RESPONSE]"],
                answer_ends: &["\n[END FINAL RESPONSE]", "[END FINAL RESPONSE]"],
                ..PLAIN
            },
            Self::CohereCommand3 => ReasoningSyntax {
                signs: &[&["<|START_THINKING|>"], &["<|START_RESPONSE|>"]],
                starts: &["<|START_THINKING|>"],
                ends: &["<|END_THINKING|>"],
                answer_starts: &["<|START_RESPONSE|>", "<|START_TEXT|>"],
                answer_ends: &["<|END_RESPONSE|>", "<|END_TEXT|>"],
                ..PLAIN
            },
            Self::FunctionaryV32 => ReasoningSyntax { signs: &[&[">>>all"]], answer_starts: &["all\n"], ..PLAIN },
            Self::Gemma4 => ReasoningSyntax {
                signs: &[&["<|channel>"]],
                starts: &["<|channel>thought\n", "<|channel>thought", "<|channel>"],
                ends: &["<channel|>"],
                ..PLAIN
            },
            Self::Granite => ReasoningSyntax {
                signs: &[&["<think></think>", "<response></response>"], &["Here is my thought process:"]],
                starts: &["<think>", "Here is my thought process:", "Here's my thought process:"],
                ends: &["</think>", "Here is my response:", "Here's my response:"],
                answer_starts: &["<response>"],
                answer_ends: &["</response> {end}"],
                ..PLAIN
            },
            Self::Harmony => ReasoningSyntax {
                signs: &[&["<|channel|>", "<|message|>"]],
                starts: &["<|channel|>analysis<|message|>"],
                ends: &["<|end|><|start|>assistant", "<|end|>"],
                answer_starts: &["<|channel|>{any}<|message|>"],
                answer_ends: &["<|end|><|start|>assistant", "<|end|>"],
                answer_prefix: "<|channel|>final<|message|>",
                has_messages: true,
                call_headers: &[
                    "<|channel|>{word} to=functions.{any}<|message|>",
                    "<|channel|>analysis to={any}<|message|>",
                    "<|channel|>commentary to={any}<|message|>",
                    "to={any}<|message|>",
                ],
            },
            Self::Mistral => {
                ReasoningSyntax { signs: &[&["[THINK]"]], starts: &["[THINK]"], ends: &["[/THINK]"], ..PLAIN }
            }
            Self::SeedOss => ReasoningSyntax {
                signs: &[&["<seed:think>"]],
                starts: &["<seed:think>"],
                ends: &["</seed:think>"],
                ..PLAIN
            },
            Self::Think => ReasoningSyntax {
                signs: &[&["<think>"], &["</think>"]],
                starts: &["<think>"],
                ends: &["</think>"],
                ..PLAIN
            },
        }
    }
}

impl ReasoningSyntax {
    /// The markers that can open a later thought. The others are prose, which opens one only at the start.
    pub fn tag_starts(&self) -> impl Iterator<Item = &'static &'static str> + use<> {
        self.starts.iter().filter(|start| !start.starts_with(char::is_alphabetic))
    }

    /// Whether a marker comes last. It must follow a header or a line, and not end a sentence.
    fn ends_with_start(&self, text: &str) -> bool {
        let before_marker = self.starts.iter().find_map(|start| text.trim_end().strip_suffix(start));
        let last_character = before_marker.map(|before| before.trim_end_matches(' ').chars().next_back());
        last_character.is_some_and(|last| last.is_none_or(|last| "\n>]:".contains(last)))
    }

    /// Whether a thought is open after the assistant's `text`. Its last marker decides, unless that is inside a sentence.
    fn is_open_after(&self, text: &str, was_open: bool) -> bool {
        let is_open_at_first = was_open || self.starts.iter().any(|start| text.trim_start().starts_with(start));
        let starts = self.tag_starts().flat_map(|start| text.match_indices(start)).map(|(at, _)| at);
        let last_start = starts.filter(|at| text[..*at].ends_with(['\n', '>', ']'])).max();
        let last_end = self.ends.iter().filter_map(|end| text.rfind(end)).max();
        last_start > last_end || (is_open_at_first && last_end.is_none())
    }

    /// Every marker and pattern. A tokenizer may have any part of one as a special token.
    pub fn markers(&self) -> Vec<&'static str> {
        [self.starts, self.ends, self.answer_starts, self.answer_ends, self.call_headers].concat()
    }
}
