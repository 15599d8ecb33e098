//! Sibling modules do not import each other, directly or in a ring.
//!
//! A module's children count as part of it: if `a::x` uses `b::y`, then `a` imports `b`. For the same reason, a parent
//! and its own children may use each other.

use std::collections::BTreeSet;
use std::path::Path;

use crate::modules::Crate;
use crate::workspace::{root, targets};

/// Modules that all reach each other, and the references between them.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Ring {
    modules: BTreeSet<String>,
    references: Vec<String>,
}

fn rings(crate_root: &Path) -> BTreeSet<Ring> {
    // Each reference is put down to the two siblings at which its paths part.
    let mut edges = Vec::new();
    for (from, to) in Crate::read(crate_root).references() {
        if let Some(fork) = from.iter().zip(&to).position(|(a, b)| a != b) {
            let reference = format!("{} uses {}", from.join("::"), to.join("::"));
            edges.push((from[..=fork].join("::"), to[..=fork].join("::"), reference));
        }
    }
    let reached_from = |start: &String| {
        let (mut reached, mut pending) = (BTreeSet::new(), vec![start.clone()]);
        while let Some(module) = pending.pop() {
            let next = edges.iter().filter(|(from, ..)| *from == module).map(|(_, to, _)| to.clone());
            pending.extend(next.filter(|to| reached.insert(to.clone())));
        }
        reached
    };
    let ring_through = |start: &String| {
        let mut modules = reached_from(start);
        modules.retain(|other| reached_from(other).contains(start));
        let within = edges.iter().filter(|(from, to, _)| modules.contains(from) && modules.contains(to));
        Ring { references: within.map(|(.., reference)| reference.clone()).collect(), modules }
    };
    let starts: BTreeSet<&String> = edges.iter().map(|(from, ..)| from).collect();
    starts.into_iter().map(ring_through).filter(|ring| !ring.modules.is_empty()).collect()
}

#[test]
fn no_modules_import_each_other() {
    let mut report = String::new();
    for target in targets() {
        let file = target.src_path.canonicalize().unwrap();
        let file = file.strip_prefix(root().canonicalize().unwrap()).unwrap();
        for Ring { modules, references } in rings(&target.src_path) {
            report += &format!("\n{}: {modules:?}\n  {}", file.display(), references.join("\n  "));
        }
    }
    assert!(report.is_empty(), "move what these modules share into one that they all import:{report}");
}

fn rings_in(source: &str) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, source).unwrap();
    rings(file.path()).into_iter().map(|ring| Vec::from_iter(ring.modules).join(" ")).collect()
}

#[test]
fn a_ring_is_found_however_its_imports_are_written() {
    for uses_a in [
        "use crate::a::A;",
        "use super::{a::{self}};",
        "use crate::A;",
        "use crate::Alias as Other;",
        "use crate::ByGlob;",
        "use crate::*; struct C(A);",
        "fn f() { use crate::a::A; }",
        "fn f() -> Vec<crate::A> {}",
        "fn f() { println!(\"{}\", super::A::NAME) }",
        "mod child { use super::super::A; }",
    ] {
        let source = format!(
            "pub use a::{{A, A as Alias, inner::*}};
             mod a {{ use crate::b::B; pub struct A; pub mod inner {{ pub struct ByGlob; }} }}
             mod b {{ pub struct B; {uses_a} }}"
        );
        assert_eq!(rings_in(&source), ["a b"], "{uses_a}");
    }
    let longer =
        "mod p { mod a { use super::b; } mod b { use super::c; } mod c { use super::a; } mod d { use super::a; } }";
    assert_eq!(rings_in(longer), ["p::a p::b p::c"]);
}

#[test]
fn imports_that_go_one_way_are_no_ring() {
    let source = "pub use {a::A, b::B};
        struct Shared;
        mod a { use crate::{B, Shared}; pub struct A; }
        mod b { use crate::*; pub struct B(Shared); fn f(a: u8) -> u8 { a } #[cfg(test)] mod tests { use crate::A; } }";
    assert_eq!(rings_in(source), [""; 0]);
}
