//! Asks a question in any chat API, whole and streamed, and gives the reply in one form.

use serde_json::{Value, json};
use shardwright_tests::server::Server;

use crate::{CHAT, MESSAGES, RESPONSES, with};

pub const APIS: [&str; 3] = [CHAT, RESPONSES, MESSAGES];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub reasoning: String,
    pub content: String,
    /// Each name with its arguments.
    pub calls: Vec<(String, String)>,
    pub reasoning_tokens: u64,
    pub is_cut_off: bool,
}

impl Answer {
    pub fn texts(&self) -> (&str, &str) {
        (&self.reasoning, &self.content)
    }

    pub fn parsed_calls(&self) -> Value {
        self.calls.iter().map(|(name, arguments)| json!([name, arguments.parse::<Value>().unwrap()])).collect()
    }

    /// A whole message has its input as an object, where a stream has the text that the model wrote.
    fn into_whole_message(mut self) -> Self {
        for (_, arguments) in &mut self.calls {
            *arguments = arguments.parse().unwrap_or(json!({"INVALID_JSON": arguments})).to_string();
        }
        self
    }

    fn add_call(&mut self, name: &Value, arguments: &str) {
        self.calls.extend(name.as_str().map(|name| (name.to_owned(), String::new())));
        self.calls.last_mut().unwrap().1 += arguments;
    }
}

pub fn question(api: &str) -> Value {
    let messages = json!([{"role": "user", "content": "go"}]);
    let own = match api {
        CHAT => json!({"messages": messages}),
        RESPONSES => json!({"input": messages}),
        _ => json!({"messages": messages, "max_tokens": 200}),
    };
    with(own, json!({"temperature": 0}))
}

/// The parameter that offers the function `name`.
pub fn tool(api: &str, name: &str, schema: &Value) -> Value {
    let tool = match api {
        CHAT => json!({"type": "function", "function": {"name": name, "parameters": schema}}),
        RESPONSES => json!({"type": "function", "name": name, "parameters": schema}),
        _ => json!({"name": name, "input_schema": schema}),
    };
    json!({"tools": [tool]})
}

/// The parameter that asks for JSON by `schema`.
pub fn format(api: &str, schema: &Value) -> Value {
    let format = json!({"type": "json_schema", "name": "x", "schema": schema});
    match api {
        CHAT => json!({"response_format": {"type": "json_schema", "json_schema": format}}),
        RESPONSES => json!({"text": {"format": format}}),
        _ => json!({"output_config": {"format": format}}),
    }
}

/// Also checks that the stream gives the same.
#[track_caller]
pub fn ask(server: &Server, api: &str, more: Value) -> Answer {
    let request = with(question(api), more);
    let whole = server.reply(api, request.clone());
    let (whole, streamed) = match api {
        CHAT => {
            let chunks = server.stream(CHAT, with(request, json!({"stream_options": {"include_usage": true}})));
            (of_chat([whole], "message"), of_chat(chunks, "delta"))
        }
        RESPONSES => (of_response(&whole), of_response_events(&events(server, api, request))),
        _ => (of_message(&whole), of_message_events(&events(server, api, request)).into_whole_message()),
    };
    assert_eq!(whole, streamed, "{api}");
    whole
}

/// The data of a stream whose events are named for their `type`.
pub fn events(server: &Server, api: &str, request: Value) -> Vec<Value> {
    let stream = server.send(api, with(request, json!({"stream": true}))).body_mut().read_to_string().unwrap();
    let parse = |event: &str| {
        let (name, data) = event.strip_prefix("event: ").and_then(|rest| rest.split_once("\ndata: ")).expect(event);
        let data: Value = data.parse().unwrap();
        assert_eq!(data["type"], name);
        data
    };
    stream.split_terminator("\n\n").map(parse).collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn of_chat(chunks: impl IntoIterator<Item = Value>, field: &str) -> Answer {
    let mut answer = Answer::default();
    for chunk in chunks {
        let (choice, details) = (&chunk["choices"][0], &chunk["usage"]["completion_tokens_details"]);
        let message = &choice[field];
        assert_eq!(message["reasoning"], message["reasoning_content"]);
        answer.reasoning += text(&message["reasoning"]);
        answer.content += text(&message["content"]);
        for call in list(&message["tool_calls"]) {
            answer.add_call(&call["function"]["name"], text(&call["function"]["arguments"]));
        }
        if let Some(reason) = choice["finish_reason"].as_str() {
            answer.is_cut_off = reason == "length";
            assert!(answer.is_cut_off || (reason == "tool_calls") != answer.calls.is_empty());
        }
        answer.reasoning_tokens = details["reasoning_tokens"].as_u64().unwrap_or(0);
    }
    answer
}

fn of_response(response: &Value) -> Answer {
    let reasoning_tokens = response["usage"]["output_tokens_details"]["reasoning_tokens"].as_u64().unwrap();
    let mut answer = Answer { reasoning_tokens, is_cut_off: response["status"] == "incomplete", ..Answer::default() };
    for item in list(&response["output"]) {
        match text(&item["type"]) {
            "reasoning" => answer.reasoning += text(&item["content"][0]["text"]),
            "message" => answer.content += text(&item["content"][0]["text"]),
            _ => answer.add_call(&item["name"], text(&item["arguments"])),
        }
    }
    answer
}

fn of_response_events(events: &[Value]) -> Answer {
    assert_eq!([&events[0]["type"], &events[1]["type"]], ["response.created", "response.in_progress"]);
    let response = &events.last().unwrap()["response"];
    let (last, mut answer, mut done) = (of_response(response), Answer::default(), Vec::new());
    for (at, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], at);
        assert!(event["output_index"].is_null() || event["output_index"] == done.len(), "{event}");
        match text(&event["type"]) {
            "response.reasoning_text.delta" => answer.reasoning += text(&event["delta"]),
            "response.output_text.delta" => answer.content += text(&event["delta"]),
            "response.function_call_arguments.delta" => answer.add_call(&Value::Null, text(&event["delta"])),
            "response.output_item.added" if event["item"]["name"].is_string() => {
                answer.add_call(&event["item"]["name"], "")
            }
            "response.output_item.done" => done.push(event["item"].clone()),
            _ => {}
        }
    }
    assert_eq!((answer.texts(), &answer.calls, &done[..]), (last.texts(), &last.calls, list(&response["output"])));
    last
}

fn of_message(message: &Value) -> Answer {
    let reasoning_tokens = message["usage"]["output_tokens_details"]["thinking_tokens"].as_u64().unwrap();
    let mut answer =
        Answer { reasoning_tokens, is_cut_off: message["stop_reason"] == "max_tokens", ..Answer::default() };
    for block in list(&message["content"]) {
        answer.reasoning += text(&block["thinking"]);
        answer.content += text(&block["text"]);
        if block["type"] == "tool_use" {
            answer.add_call(&block["name"], &block["input"].to_string());
        }
    }
    answer
}

fn of_message_events(events: &[Value]) -> Answer {
    let [start, blocks @ .., end, stop] = events else { panic!("{events:?}") };
    assert_eq!([&start["type"], &end["type"], &stop["type"]], ["message_start", "message_delta", "message_stop"]);
    let (mut answer, mut index) = (of_message(&with(end.clone(), end["delta"].clone())), 0);
    for event in blocks {
        assert_eq!(event["index"], index);
        index += usize::from(event["type"] == "content_block_stop");
        let (name, delta) = (&event["content_block"]["name"], &event["delta"]);
        answer.reasoning += text(&delta["thinking"]);
        answer.content += text(&delta["text"]);
        if name.is_string() || delta["partial_json"].is_string() {
            answer.add_call(name, text(&delta["partial_json"]));
        }
    }
    answer
}
