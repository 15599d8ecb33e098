//! LoRA adapters as PEFT saves them: `files.rs` fetches one, `config.rs` and `base.rs` judge it, and `adapter.rs` keeps
//! it ready for a slot.

mod adapter;
mod base;
mod config;
mod files;
mod patterns;

pub use self::adapter::{LoraAdapter, LoraModule};
pub use self::base::LoraBase;
pub use self::config::PeftConfig;
pub use self::files::{AdapterError, AdapterSource};
