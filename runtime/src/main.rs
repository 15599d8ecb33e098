//! `shardwright`: plans a model, and serves it.
//!
//! This binary reads the flags, and wires up the libraries beside it. A request passes through them in this order, and
//! each imports only later ones: `api`, `text`, `engine`, `worker`, `loader`.

mod adapters;
mod cli;
mod commands;
mod compat;
mod draft;
mod info;
mod logging;
mod lora_args;
mod nodes;
mod overrides;
mod pooler_config;
mod speculation_args;
mod start;
mod values;

use shardwright_api::STACK_BYTES;
use shardwright_engine::allocator;

use crate::cli::{Command, LogFormat};

fn main() {
    allocator::limit_free_lists();
    let (words, environment) = (Vec::from_iter(std::env::args_os()), std::env::vars_os().collect());
    let (command, notes) = compat::parse(&words, &environment).unwrap_or_else(|error| error.exit());
    logging::start(if let Command::Serve(arguments) = &command { arguments.log_format } else { LogFormat::Text });
    for note in notes {
        tracing::info!("{note}");
    }
    // A panic here unwinds past the flush below.
    let _flush = logging::FlushOnDrop;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build();
    let code = match runtime {
        Ok(runtime) => std::mem::ManuallyDrop::new(runtime).block_on(commands::run(command)),
        Err(error) => commands::fail(&error.into(), commands::FAILED),
    };
    logging::flush();
    // Exiting outright, with nothing dropped, means that a hung rank cannot hold the process.
    std::process::exit(code)
}
