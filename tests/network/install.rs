//! `cargo install` gives a program that works away from this checkout.

use std::path::Path;
use std::process::Command;

use serde_json::json;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::serve_by;
use tempfile::TempDir;

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Commits the working tree, as it is now, to a new repository in `folder`, and returns its URL.
fn publish_working_tree(folder: &Path) -> String {
    let repository = folder.join("shardwright.git");
    run(Command::new("git").args(["init", "--bare"]).arg(&repository));
    for arguments in ["add --all", "commit --no-gpg-sign --no-verify --message test"] {
        let mut git = Command::new("git");
        git.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).arg("--git-dir").arg(&repository);
        run(git
            .args("--work-tree . -c user.name=test -c user.email=test@localhost".split(' '))
            .args(arguments.split(' ')));
    }
    format!("file://{}", repository.display())
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_program_installs_from_a_git_url_and_from_a_clone_and_then_serves() {
    let (scratch, model) = (TempDir::new().unwrap(), TinyModel::default().in_folder());
    let (url, clone) = (publish_working_tree(scratch.path()), scratch.path().join("clone"));
    run(Command::new("git").args(["clone", &url]).arg(&clone));

    // The folder keeps the dependencies for the next run. Our own crates must go: cargo takes a checkout from a git URL
    // for unchanged, and would reuse what it built from an older one.
    let target = concat!(env!("CARGO_TARGET_TMPDIR"), "/install");
    run(Command::new(env!("CARGO")).current_dir(&clone).args(["clean", "--workspace", "--target-dir", target]));

    let from_git = (scratch.path(), &["--git", &url, "shardwright"][..]);
    let from_a_clone = (clone.as_path(), &["--path", "runtime"][..]);
    let roots = [from_git, from_a_clone].map(|(folder, source)| {
        let root = TempDir::new().unwrap();
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(folder).args(["install", "--locked"]).args(source).arg("--root").arg(root.path());
        // A release build would take several times as long.
        run(cargo.args(["--debug", "--target-dir", target]));
        root
    });

    drop(scratch);
    for root in roots {
        let server = serve_by(root.path().join("bin/shardwright"), model.path(), "").ready();
        let reply = server.complete(json!({"prompt": "go", "max_tokens": 3, "ignore_eos": true}));
        assert_eq!(reply["finish_reason"], "length");
    }
}
