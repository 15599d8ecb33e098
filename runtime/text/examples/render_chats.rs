//! Renders conversations with a model's chat template, for tests/reference/chat_templates.py.
//!
//! `render_chats FOLDER` reads a conversation from each line of its input, and writes a line with the `prompt` or the
//! `error`.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use shardwright_engine::MemoryBudget;
use shardwright_loader::ModelFiles;
use shardwright_text::{Chat, Conversation};

#[derive(Deserialize)]
struct Line {
    messages: Vec<Value>,
    tools: Vec<Value>,
    add_generation_prompt: bool,
    continue_final_message: bool,
    variables: Map<String, Value>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let folder = std::env::args().nth(1).context("give a model's folder")?;
    let files = ModelFiles::open(&folder, &Default::default(), Box::new(|_, _, _| ())).await?;
    let chat = Chat::load(&files, None, None).await?.context("the model has no chat template")?;
    for line in std::io::stdin().lines() {
        let Line { messages, tools, add_generation_prompt, continue_final_message, variables } =
            serde_json::from_str(&line?)?;
        let conversation = Conversation { messages, tools, add_generation_prompt, continue_final_message, variables };
        match chat.render(conversation, &MemoryBudget::new(1 << 30).reservation()) {
            Ok(prompt) => println!("{}", json!({"prompt": prompt})),
            Err(error) => println!("{}", json!({"error": format!("{error:#}")})),
        }
    }
    Ok(())
}
