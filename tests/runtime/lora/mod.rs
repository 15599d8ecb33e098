//! LoRA adapters.

mod api;
mod list_file;
mod output;
mod refusals;
