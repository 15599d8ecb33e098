//! The table of the formats in which models write tool calls. The names are those of vLLM's `--tool-call-parser`.

use clap::ValueEnum;

/// A template is tried against the formats in this order, so those with the most common markers come last.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ToolFormat {
    /// Apertus
    Apertus,
    /// Command R7B, Command A and later
    #[value(alias = "cohere_command4")]
    CohereCommand3,
    /// Command R and R+
    CohereCommandR,
    /// DeepSeek V3 and R1
    DeepseekV3,
    /// DeepSeek V3.1
    DeepseekV31,
    /// DeepSeek V3.2
    DeepseekV32,
    /// DeepSeek V4
    DeepseekV4,
    /// Functionary v3.2
    FunctionaryV32,
    /// FunctionGemma
    Functiongemma,
    /// Gemma 4
    Gemma4,
    /// GigaChat 3
    Gigachat3,
    /// GLM 4.5 and later
    #[value(alias = "glm47")]
    Glm45,
    /// Granite 3
    Granite,
    /// gpt-oss
    #[value(name = "openai", alias = "harmony")]
    Harmony,
    /// InternLM 2
    Internlm,
    /// Kimi K2
    KimiK2,
    /// LFM2
    Lfm2,
    /// LongCat
    Longcat,
    /// MiniMax M2
    MinimaxM2,
    /// MiniMax M1 and Apriel
    #[value(alias = "apriel")]
    Minimax,
    /// MiroThinker
    Mirothinker,
    /// Mistral, Ministral and Devstral
    Mistral,
    /// Phi-4-mini and FireFunction
    #[value(alias = "firefunction")]
    Phi4MiniJson,
    /// A Python list of calls, as Llama 4 and OLMo 3 write it
    #[value(aliases = ["llama4_pythonic", "olmo3"])]
    Pythonic,
    /// Seed-OSS
    SeedOss,
    /// Step 3
    Step3,
    /// Qwen3-Coder, Qwen3.5, Nemotron 3 and Step 3.5
    #[value(aliases = ["qwen3_xml", "step3p5"])]
    Qwen3Coder,
    /// Functionary v3.1
    FunctionaryV31,
    /// JSON between <tool_call> tags, as Hermes, Qwen and many others write it
    #[value(aliases = ["qwen3_json", "granite4"])]
    Hermes,
    /// A reply that is just JSON objects, perhaps after <|python_tag|>
    #[value(alias = "llama4_json")]
    Llama3Json,
}

/// How a grammar writes calls: `start`, then the calls joined by `separator`, then `end`. Each call is `before_name`,
/// the name, `before_arguments`, a JSON object and `after_arguments`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallTemplate {
    pub start: &'static str,
    pub before_name: &'static str,
    pub before_arguments: &'static str,
    pub after_arguments: &'static str,
    pub separator: &'static str,
    pub end: &'static str,
    /// The model may leave out `start`.
    pub is_start_optional: bool,
}

/// Every format also accepts a call as a JSON object, and the punctuation of a list around its calls.
#[derive(Clone, Copy)]
pub(super) struct ToolSyntax {
    /// A chat template has this format if it contains all the strings of one of these sets.
    signs: &'static [&'static [&'static str]],
    /// The markers at which content ends and calls may begin.
    pub opens: &'static [&'static str],
    /// The [patterns](super::input::Input::pattern) that name the function, each with the arguments that follow it.
    pub headers: &'static [(&'static str, Arguments)],
    /// The markers that may follow a call.
    pub closes: &'static [&'static str],
    /// The opening markers also occur in ordinary text, so only a function of the request makes a call.
    pub is_ambiguous: bool,
    /// A JSON call is `{"add": {…}}`.
    pub name_is_key: bool,
    /// Arguments need not be JSON, as the code for gpt-oss's `python` is not.
    pub takes_free_text: bool,
    /// If the template's `start` is optional: the pattern of a call, from after its first brace up to its arguments.
    pub unmarked_head: Option<&'static str>,
    template: CallTemplate,
}

#[derive(Clone, Copy)]
pub(super) enum Arguments {
    Json,
    /// An object with bare keys, and with unescaped strings between two of this marker.
    Quoted(&'static str),
    /// Python's keyword arguments, and the closing parenthesis.
    Keywords,
    Xml(&'static Tags),
}

pub(super) struct Tags {
    /// The patterns that name a parameter and start its value.
    pub parameters: &'static [(&'static str, Typed)],
    pub value_ends: &'static [&'static str],
    /// The patterns before which a value ends, for models that forget its closing tag.
    pub implied_ends: &'static [&'static str],
    pub call_ends: &'static [&'static str],
}

/// What decides whether a value such as `12` is a string.
#[derive(Clone, Copy)]
pub(super) enum Typed {
    BySchema,
    AsString,
    AsJson,
}

const fn json_calls(start: &'static str, separator: &'static str, end: &'static str) -> CallTemplate {
    let (before_name, before_arguments) = (r#"{"name": ""#, r#"", "arguments": "#);
    CallTemplate {
        start,
        before_name,
        before_arguments,
        after_arguments: "}",
        separator,
        end,
        is_start_optional: false,
    }
}

const EMPTY: CallTemplate = CallTemplate {
    start: "",
    before_name: "",
    before_arguments: "",
    after_arguments: "",
    separator: "",
    end: "",
    is_start_optional: false,
};

/// JSON calls without any marker.
pub(super) const BARE: ToolSyntax = ToolSyntax {
    signs: &[],
    opens: &[],
    headers: &[],
    closes: &[],
    is_ambiguous: false,
    name_is_key: false,
    takes_free_text: false,
    unmarked_head: None,
    template: EMPTY,
};

const DSML: &[(&str, Arguments)] = &[(
    r#"<｜DSML｜invoke name="{name}">"#,
    Arguments::Xml(&Tags {
        parameters: &[
            (r#"<｜DSML｜parameter name="{key}" string="true">"#, Typed::AsString),
            (r#"<｜DSML｜parameter name="{key}" string="false">"#, Typed::AsJson),
        ],
        value_ends: &["</｜DSML｜parameter>"],
        implied_ends: &[],
        call_ends: &["</｜DSML｜invoke>"],
    }),
)];

const GLM: Arguments = Arguments::Xml(&Tags {
    parameters: &[("<arg_key>{key}</arg_key> <arg_value>", Typed::BySchema)],
    value_ends: &["</arg_value>"],
    implied_ends: &[],
    call_ends: &["</tool_call>"],
});

const MINIMAX: Arguments = Arguments::Xml(&Tags {
    parameters: &[(r#"<parameter name="{key}">"#, Typed::BySchema), ("<parameter name={key}>", Typed::BySchema)],
    value_ends: &["</parameter>"],
    implied_ends: &[],
    call_ends: &["</invoke>"],
});

const QWEN: Arguments = Arguments::Xml(&Tags {
    parameters: &[("<parameter={key}>\n", Typed::BySchema), ("<parameter={key}>", Typed::BySchema)],
    value_ends: &["\n</parameter>", "</parameter>"],
    implied_ends: &["\n<parameter={key}>\n", "\n</function>\n</tool_call>"],
    call_ends: &["</function>", "</tool_call>"],
});

const SEED: Arguments = Arguments::Xml(&Tags {
    parameters: &[("<parameter={key}>", Typed::BySchema)],
    value_ends: &["</parameter>"],
    implied_ends: &[],
    call_ends: &["</function>"],
});

const STEP: Arguments = Arguments::Xml(&Tags {
    parameters: &[(r#"<steptml:parameter name="{key}">"#, Typed::BySchema)],
    value_ends: &["</steptml:parameter>"],
    implied_ends: &[],
    call_ends: &["</steptml:invoke>"],
});

impl ToolFormat {
    /// Guesses the format from a chat template, which renders past calls in the format that the model generates.
    pub fn of_template(source: &str) -> Option<Self> {
        let has_all = |signs: &&[&str]| signs.iter().all(|sign| source.contains(sign));
        Self::value_variants().iter().copied().find(|format| format.syntax().signs.iter().any(has_all))
    }

    pub fn call_template(self) -> CallTemplate {
        self.syntax().template
    }

    pub(super) fn syntax(self) -> ToolSyntax {
        use Arguments::{Json, Keywords, Quoted};
        match self {
            Self::Apertus => ToolSyntax {
                signs: &[&["<|tools_prefix|>"]],
                opens: &["<|tools_prefix|>"],
                closes: &["<|tools_suffix|>"],
                name_is_key: true,
                template: CallTemplate {
                    before_name: r#"{""#,
                    before_arguments: r#"": "#,
                    ..json_calls("<|tools_prefix|>[", ", ", "]<|tools_suffix|>")
                },
                ..BARE
            },
            Self::CohereCommand3 => ToolSyntax {
                signs: &[&["<|START_ACTION|>"]],
                opens: &["<|START_ACTION|>"],
                closes: &["<|END_ACTION|>"],
                template: CallTemplate {
                    before_name: r#"{"tool_name": ""#,
                    before_arguments: r#"", "parameters": "#,
                    ..json_calls("<|START_ACTION|>[\n    ", ",\n    ", "\n]<|END_ACTION|>")
                },
                ..BARE
            },
            Self::CohereCommandR => ToolSyntax {
                signs: &[&["<|CHATBOT_TOKEN|>", "Action:", "tool_name"]],
                opens: &["Action:\n```json", "Action: ```json"],
                closes: &["```"],
                is_ambiguous: true,
                template: CallTemplate {
                    before_name: r#"{"tool_name": ""#,
                    before_arguments: r#"", "parameters": "#,
                    ..json_calls("Action:\n```json\n[\n    ", ",\n    ", "\n]```")
                },
                ..BARE
            },
            Self::DeepseekV3 => ToolSyntax {
                signs: &[&["<｜tool▁calls▁begin｜>", "```json"]],
                opens: &["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"],
                headers: &[("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name} ```json", Json)],
                closes: &["```", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"],
                template: CallTemplate {
                    start: "<｜tool▁calls▁begin｜>",
                    before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                    before_arguments: "\n```json\n",
                    after_arguments: "\n```<｜tool▁call▁end｜>",
                    separator: "\n",
                    end: "<｜tool▁calls▁end｜>",
                    ..EMPTY
                },
                ..BARE
            },
            Self::DeepseekV31 => ToolSyntax {
                signs: &[&["<｜tool▁calls▁begin｜>"]],
                opens: &["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"],
                headers: &[("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>", Json)],
                closes: &["<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"],
                template: CallTemplate {
                    start: "<｜tool▁calls▁begin｜>",
                    before_name: "<｜tool▁call▁begin｜>",
                    before_arguments: "<｜tool▁sep｜>",
                    after_arguments: "<｜tool▁call▁end｜>",
                    separator: "",
                    end: "<｜tool▁calls▁end｜>",
                    ..EMPTY
                },
                ..BARE
            },
            Self::DeepseekV32 => ToolSyntax {
                signs: &[&["｜DSML｜", "function_calls>"]],
                opens: &["<｜DSML｜function_calls>"],
                headers: DSML,
                closes: &["</｜DSML｜function_calls>"],
                template: json_calls("<｜DSML｜function_calls>\n", "\n", "\n</｜DSML｜function_calls>"),
                ..BARE
            },
            Self::DeepseekV4 => ToolSyntax {
                signs: &[&["｜DSML｜"]],
                opens: &["<｜DSML｜tool_calls>"],
                headers: DSML,
                closes: &["</｜DSML｜tool_calls>"],
                template: json_calls("<｜DSML｜tool_calls>\n", "\n", "\n</｜DSML｜tool_calls>"),
                ..BARE
            },
            // The prompt ends with the first `>>>`.
            Self::FunctionaryV32 => ToolSyntax {
                signs: &[&[">>>all"]],
                opens: &[">>>"],
                headers: &[("{name}\n", Json)],
                is_ambiguous: true,
                template: CallTemplate { before_arguments: "\n", separator: ">>>", ..EMPTY },
                ..BARE
            },
            Self::Functiongemma => ToolSyntax {
                signs: &[&["<start_function_call>"]],
                opens: &["<start_function_call>"],
                headers: &[("<start_function_call>call:{name}", Quoted("<escape>"))],
                closes: &["<end_function_call>"],
                template: json_calls(
                    "<start_function_call>",
                    "<end_function_call><start_function_call>",
                    "<end_function_call>",
                ),
                ..BARE
            },
            Self::Gemma4 => ToolSyntax {
                signs: &[&["<|tool_call>"]],
                opens: &["<|tool_call>"],
                headers: &[("<|tool_call>call:{name}", Quoted(r#"<|"|>"#))],
                closes: &["<tool_call|>"],
                template: json_calls("<|tool_call>", "<tool_call|><|tool_call>", "<tool_call|>"),
                ..BARE
            },
            Self::Gigachat3 => ToolSyntax {
                signs: &[&["<|role_sep|>", "function call"], &["<|role_sep|>", "<|function_call|>"]],
                opens: &[
                    "<|function_call|>",
                    "<|message_sep|>\n\nfunction call<|role_sep|>",
                    "function call<|role_sep|>",
                ],
                closes: &["<|message_sep|>"],
                template: json_calls("<|function_call|>", "<|function_call|>", ""),
                ..BARE
            },
            Self::Glm45 => ToolSyntax {
                signs: &[&["<tool_call>", "<arg_key>"]],
                opens: &["<tool_call>"],
                headers: &[("<tool_call> {name}", GLM)],
                closes: &["</tool_call>"],
                template: json_calls("<tool_call>", "</tool_call><tool_call>", "</tool_call>"),
                ..BARE
            },
            Self::Granite => ToolSyntax {
                signs: &[&["<|start_of_role|>", "<|tool_call|>"]],
                opens: &["<|tool_call|>", "<tool_call>"],
                template: json_calls("<|tool_call|>[", ", ", "]"),
                ..BARE
            },
            Self::Harmony => ToolSyntax {
                signs: &[&["<|channel|>", "<|message|>"]],
                opens: &["<|start|>assistant", "<|channel|>", "to=functions."],
                headers: &[
                    ("<|channel|>{word} to=functions.{name}{any}<|message|>", Json),
                    ("to=functions.{name}{any}<|message|>", Json),
                    ("<|channel|>{word} to={name}{any}<|message|>", Json),
                    ("to={name}{any}<|message|>", Json),
                ],
                takes_free_text: true,
                closes: &["<|end|>", "<|call|>"],
                template: CallTemplate {
                    start: "<|channel|>",
                    before_name: "commentary to=functions.",
                    before_arguments: " <|constrain|>json<|message|>",
                    separator: "<|end|><|start|>assistant<|channel|>",
                    ..EMPTY
                },
                ..BARE
            },
            Self::Internlm => ToolSyntax {
                signs: &[&["<|action_start|>"]],
                opens: &["<|action_start|><|plugin|>"],
                closes: &["<|action_end|>"],
                template: json_calls("<|action_start|><|plugin|>\n", "\n", "<|action_end|>"),
                ..BARE
            },
            Self::KimiK2 => ToolSyntax {
                signs: &[&["<|tool_calls_section_begin|>"]],
                opens: &["<|tool_calls_section_begin|>", "<|tool_call_begin|>"],
                headers: &[
                    ("<|tool_call_begin|> functions.{name}:{word} <|tool_call_argument_begin|>", Json),
                    ("<|tool_call_begin|> {name}:{word} <|tool_call_argument_begin|>", Json),
                ],
                closes: &["<|tool_call_end|>", "<|tool_calls_section_end|>"],
                template: CallTemplate {
                    start: "<|tool_calls_section_begin|>",
                    before_name: "<|tool_call_begin|>functions.",
                    before_arguments: ":0<|tool_call_argument_begin|>",
                    after_arguments: "<|tool_call_end|>",
                    separator: "",
                    end: "<|tool_calls_section_end|>",
                    ..EMPTY
                },
                ..BARE
            },
            Self::Lfm2 => ToolSyntax {
                signs: &[&["<|tool_call_start|>"], &["<|im_start|>", "List of tools: "]],
                opens: &["<|tool_call_start|>"],
                headers: &[("{name}(", Keywords)],
                closes: &["<|tool_call_end|>"],
                template: json_calls("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
                ..BARE
            },
            Self::Longcat => ToolSyntax {
                signs: &[&["<longcat_tool_call>"]],
                opens: &["<longcat_tool_call>"],
                closes: &["</longcat_tool_call>"],
                template: json_calls(
                    "<longcat_tool_call>\n",
                    "\n</longcat_tool_call>\n<longcat_tool_call>\n",
                    "\n</longcat_tool_call>",
                ),
                ..BARE
            },
            Self::MinimaxM2 => ToolSyntax {
                signs: &[&["<minimax:tool_call>"]],
                opens: &["<minimax:tool_call>"],
                headers: &[(r#"<invoke name="{name}">"#, MINIMAX), ("<invoke name={name}>", MINIMAX)],
                closes: &["</minimax:tool_call>"],
                template: json_calls("<minimax:tool_call>\n", "\n", "\n</minimax:tool_call>"),
                ..BARE
            },
            Self::Minimax => ToolSyntax {
                signs: &[&["<tool_calls>"]],
                opens: &["<tool_calls>"],
                closes: &["</tool_calls>"],
                template: json_calls("<tool_calls>[", ", ", "]</tool_calls>"),
                ..BARE
            },
            // Its template describes both its own format and Hermes's.
            Self::Mirothinker => ToolSyntax {
                signs: &[&["<use_mcp_tool>"]],
                opens: &["<use_mcp_tool>", "<tool_call>"],
                headers: &[("<server_name>{any}</server_name> <tool_name>{name}</tool_name> <arguments>", Json)],
                closes: &["</arguments>", "</use_mcp_tool>", "</tool_call>"],
                template: json_calls("<use_mcp_tool>\n", "\n", "\n</use_mcp_tool>"),
                ..BARE
            },
            Self::Mistral => ToolSyntax {
                signs: &[&["[TOOL_CALLS]"]],
                opens: &["[TOOL_CALLS]"],
                headers: &[
                    ("[TOOL_CALLS] {name}[CALL_ID]{word}[ARGS]", Json),
                    ("[TOOL_CALLS] {name}[ARGS]", Json),
                    ("[TOOL_CALLS] {name}", Json),
                ],
                // Older tokenizers have no `[ARGS]`.
                template: json_calls("[TOOL_CALLS][", ", ", "]"),
                ..BARE
            },
            Self::Phi4MiniJson => ToolSyntax {
                signs: &[&["functools["]],
                opens: &["functools["],
                template: json_calls("functools[", ", ", "]"),
                ..BARE
            },
            Self::Pythonic => ToolSyntax {
                signs: &[&["<|python_start|>"], &["func_name1("], &["<functions>", "<function_calls>"]],
                opens: &["<|python_start|>", "<function_calls>"],
                headers: &[("{name}(**", Json), ("{name}(", Keywords)],
                closes: &[")", "<|python_end|>", "</function_calls>"],
                // A list of JSON calls could not be told from an answer that is a JSON array.
                template: CallTemplate {
                    start: "[",
                    before_name: "",
                    before_arguments: "(**",
                    after_arguments: ")",
                    separator: ", ",
                    end: "]",
                    ..EMPTY
                },
                ..BARE
            },
            Self::SeedOss => ToolSyntax {
                signs: &[&["<seed:tool_call>"]],
                opens: &["<seed:tool_call>"],
                headers: &[("<function={name}>", SEED)],
                closes: &["</seed:tool_call>"],
                template: json_calls("<seed:tool_call>\n", "\n", "\n</seed:tool_call>"),
                ..BARE
            },
            Self::Step3 => ToolSyntax {
                signs: &[&["<steptml:invoke"]],
                opens: &["<｜tool_calls_begin｜>", "<｜tool_call_begin｜>"],
                headers: &[(r#"<｜tool_call_begin｜> function<｜tool_sep｜> <steptml:invoke name="{name}">"#, STEP)],
                closes: &["<｜tool_call_end｜>", "<｜tool_calls_end｜>"],
                template: json_calls("<｜tool_calls_begin｜>", "\n", "<｜tool_calls_end｜>"),
                ..BARE
            },
            // These models often leave out `<tool_call>`.
            Self::Qwen3Coder => ToolSyntax {
                signs: &[&["<tool_call>", "<function="]],
                opens: &["<tool_call>", "<function="],
                headers: &[("<function={name}>", QWEN)],
                closes: &["</tool_call>"],
                template: json_calls("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
                ..BARE
            },
            Self::FunctionaryV31 => ToolSyntax {
                signs: &[&["<function="]],
                opens: &["<function="],
                headers: &[("<function={name}>", Json)],
                closes: &["</function>"],
                template: CallTemplate {
                    start: "<function=",
                    before_name: "",
                    before_arguments: ">",
                    after_arguments: "</function>",
                    separator: "<function=",
                    end: "",
                    ..EMPTY
                },
                ..BARE
            },
            Self::Hermes => ToolSyntax {
                signs: &[&["<tool_call>"]],
                opens: &["<tool_call>"],
                closes: &["</tool_call>"],
                template: json_calls("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
                ..BARE
            },
            Self::Llama3Json => ToolSyntax {
                signs: &[&["ipython", "parameters"]],
                opens: &["<|python_tag|>"],
                unmarked_head: Some(r#" "name" : "{name}" , "parameters" : "#),
                template: CallTemplate {
                    is_start_optional: true,
                    before_arguments: r#"", "parameters": "#,
                    ..json_calls("<|python_tag|>", "; ", "")
                },
                ..BARE
            },
        }
    }
}

impl ToolSyntax {
    /// Every marker and pattern. A tokenizer may have any part of one as a special token.
    pub fn markers(&self) -> Vec<&'static str> {
        let mut markers = [self.opens, self.closes, &[self.template.before_arguments]].concat();
        for (header, arguments) in self.headers {
            markers.push(header);
            match arguments {
                Arguments::Json | Arguments::Keywords => {}
                Arguments::Quoted(quote) => markers.push(quote),
                Arguments::Xml(tags) => {
                    markers.extend(tags.parameters.iter().map(|(pattern, _)| pattern));
                    markers.extend([tags.value_ends, tags.call_ends].concat());
                }
            }
        }
        markers
    }
}
