//! The files that layers add up to. It is only a map: no path of an archive ever reaches the file system as it is.

use std::collections::BTreeMap;

use crate::error::{ErrorKind, Result};
use crate::store::{File, Files};
use crate::weights::printable;

const WHITEOUT: &str = ".wh.";
const OPAQUE_WHITEOUT: &str = ".wh..wh..opq";
const MAX_LINKS: usize = 16;

pub enum Entry {
    File(File),
    /// Its target, as the archive gives it.
    Symlink(String),
    /// Its target, from the archive's root.
    HardLink(String),
}

#[derive(Default)]
pub struct Tree(BTreeMap<String, Entry>);

/// `path` without `.`, `..` or empty parts. `None` if it leads out of the root.
pub fn normalized(path: &str) -> Option<String> {
    let mut parts = Vec::new();
    for part in path.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part == ".." {
            parts.pop()?;
        } else {
            parts.push(part);
        }
    }
    (!path.contains('\0')).then(|| parts.join("/"))
}

/// The folder, with its closing slash, and the name.
fn split(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

impl Tree {
    /// Puts a layer on top. Its whiteouts hide only what is in lower layers.
    pub fn apply(&mut self, entries: Vec<(String, Entry)>) {
        let entries = entries.into_iter().filter_map(|(path, entry)| Some((normalized(&path)?, entry)));
        let (whiteouts, entries): (Vec<_>, Vec<_>) = entries.partition(|(path, _)| split(path).1.starts_with(WHITEOUT));
        for (path, _) in &whiteouts {
            match split(path) {
                (folder, OPAQUE_WHITEOUT) => self.empty(folder),
                (folder, name) => self.remove(&format!("{folder}{}", &name[WHITEOUT.len()..])),
            }
        }
        for (path, entry) in entries {
            // A hard link keeps its contents when a later layer replaces its target.
            let entry = match entry {
                Entry::HardLink(target) => match normalized(&target).and_then(|target| self.follow(&target)) {
                    Some(file) => Entry::File(file.clone()),
                    None => continue,
                },
                entry => entry,
            };
            self.remove(&path);
            self.0.insert(path, entry);
        }
    }

    /// The files under `root`, or under the one folder in it that has a config.json nearest to the top. If none has, an
    /// adapter_config.json counts.
    pub fn into_model(self, root: Option<&str>) -> Result<Files> {
        let root = root.map(|root| format!("{root}/")).unwrap_or_default();
        let within = || self.0.keys().filter(|path| path.starts_with(&root));
        let having = |file| Vec::from_iter(within().map(|path| split(path)).filter(|(_, name)| *name == file));
        let mut folders =
            Some(having("config.json")).filter(|all| !all.is_empty()).unwrap_or_else(|| having("adapter_config.json"));
        let depth = |(folder, _): &(&str, &str)| folder.matches('/').count();
        folders.sort_by_key(depth);
        let folder = match &folders[..] {
            [one, other, ..] if depth(one) == depth(other) => {
                let (one, other) = (printable(one.0), printable(other.0));
                return Err(ErrorKind::Unsupported.because(format!("it holds several models, in {one} and {other}")));
            }
            [(folder, _), ..] => folder,
            [] => root.as_str(),
        };
        let file = |path: &String| Some((path.strip_prefix(folder)?.to_owned(), self.follow(path)?.clone()));
        Ok(within().filter_map(file).collect())
    }

    fn follow(&self, path: &str) -> Option<&File> {
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS {
            path = match self.0.get(&path)? {
                Entry::File(file) => return Some(file),
                Entry::Symlink(target) if !target.starts_with('/') => {
                    normalized(&format!("{}{target}", split(&path).0))?
                }
                Entry::Symlink(target) | Entry::HardLink(target) => normalized(target)?,
            };
        }
        None
    }

    fn remove(&mut self, path: &str) {
        self.0.remove(path);
        self.empty(&format!("{path}/"));
    }

    fn empty(&mut self, folder: &str) {
        let inside =
            self.0.range(folder.to_owned()..).map(|(path, _)| path).take_while(|path| path.starts_with(folder));
        for path in Vec::from_iter(inside.cloned()) {
            self.0.remove(&path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each layer lists `PATH`, `PATH>SYMLINK` or `PATH=HARDLINK`. The result has `NAME:LAYER` for each file.
    fn model(layers: &[&str]) -> Result<String> {
        let mut tree = Tree::default();
        for (number, layer) in layers.iter().enumerate() {
            let entry = |word: &str| match (word.split_once('>'), word.split_once('=')) {
                (Some((path, target)), _) => (path.to_owned(), Entry::Symlink(target.to_owned())),
                (_, Some((path, target))) => (path.to_owned(), Entry::HardLink(target.to_owned())),
                _ => (word.to_owned(), Entry::File(File::InMemory(number.to_string().into()))),
            };
            tree.apply(layer.split(' ').map(entry).collect());
        }
        let describe = |(name, file)| match file {
            File::InMemory(layer) => format!("{name}:{}", layer[0] as char),
            _ => unreachable!(),
        };
        Ok(Vec::from_iter(tree.into_model(Some("models"))?.into_iter().map(describe)).join(" "))
    }

    #[test]
    fn upper_layers_replace_and_hide_what_is_below() {
        let lower = "models/a models/b models/c/d models/cd";
        assert_eq!(model(&[lower, "./models/a models/.wh.b models/.wh.c"]).unwrap(), "a:1 cd:0");
        assert_eq!(model(&[lower, "models/e models/.wh..wh..opq"]).unwrap(), "e:1");
        assert_eq!(model(&[lower, "models/e .wh.models"]).unwrap(), "e:1");
        assert_eq!(model(&["models/a models/b=models/a", "models/a"]).unwrap(), "a:1 b:0");
    }

    #[test]
    fn links_are_followed_within_the_image_and_no_path_leaves_it() {
        let links = "models/blobs/1 models/m/config.json>../blobs/1 models/m/a>/models/blobs/1 models/m/loop>loop \
                     models/m/host>/etc/passwd models/m/up>../../../x models/m/../../../y ../models/m/z";
        assert_eq!(model(&[links]).unwrap(), "a:0 config.json:0");
    }

    #[test]
    fn the_model_is_where_the_topmost_config_is() {
        assert_eq!(model(&["models/m/config.json models/m/p/config.json"]).unwrap(), "config.json:0 p/config.json:0");
        let error = model(&["models/a/config.json models/b/config.json"]).unwrap_err();
        assert!(error.message.contains("several models, in models/a/ and models/b/"), "{error}");
    }
}
