use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use shardwright_hub_standin::StandIn;

/// Serves folders as Hugging Face repositories, until it is killed.
///
/// Prints its endpoint when it is ready. Large files come from a second, free port of the same address.
#[derive(Parser)]
struct Arguments {
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: SocketAddr,

    /// Answers on one port, with no redirects
    #[arg(long)]
    simple_mirror: bool,

    #[arg(value_name = "REPO=FOLDER", required = true, value_parser = repo_and_folder)]
    repos: Vec<(String, PathBuf)>,
}

fn repo_and_folder(argument: &str) -> Result<(String, PathBuf), &'static str> {
    let pair = argument.split_once('=').filter(|(repo, _)| repo.split('/').count() == 2);
    pair.map(|(repo, folder)| (repo.to_owned(), folder.into())).ok_or("write OWNER/NAME=FOLDER")
}

fn main() -> ExitCode {
    let Arguments { listen, simple_mirror, repos } = Arguments::parse();
    let repos = repos.iter().map(|(repo, folder)| (repo.as_str(), folder.as_path()));
    let hub = match StandIn::listen_with(listen, repos) {
        Ok(hub) => hub,
        Err(error) => {
            eprintln!("hub-standin: cannot serve on {listen}: {error}");
            return ExitCode::FAILURE;
        }
    };
    if simple_mirror {
        hub.act_as_simple_mirror();
    }
    println!("{}", hub.endpoint());
    loop {
        std::thread::park();
    }
}
