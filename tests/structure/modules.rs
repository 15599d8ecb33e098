//! Reads a crate's source, and finds the modules that each module refers to.
//!
//! Paths count wherever they are written: in a `use`, in code, or in a macro's arguments. They are followed through
//! re-exports, aliases and globs to the module that defines the item. `#[cfg(test)]` modules are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Expr, ExprLit, Item, ItemMod, ItemUse, Lit, Meta, UseTree};

/// Such as `["cpu", "simd"]`. A module's path starts at the crate's root, whose own path is empty.
pub type Segments = Vec<String>;

#[derive(Default)]
struct Module {
    items: BTreeSet<String>,
    /// The name that a `use` gives, and the path that it stands for.
    imports: Vec<(String, Segments)>,
    globs: Vec<Segments>,
    /// Every path that is written in the module.
    paths: BTreeSet<Segments>,
}

#[derive(Default)]
pub struct Crate(BTreeMap<Segments, Module>);

enum Found {
    Module(Segments),
    ItemIn(Segments),
}

impl Crate {
    pub fn read(root: &Path) -> Self {
        let mut this = Self::default();
        this.add(Vec::new(), &parse(root), root, root.parent().unwrap());
        this
    }

    /// Each pair of a module and one whose items it refers to.
    pub fn references(&self) -> BTreeSet<(Segments, Segments)> {
        let mut references = BTreeSet::new();
        for (name, module) in &self.0 {
            for path in &module.paths {
                match self.resolve(name, path, &mut Vec::new()) {
                    // A lone name that is also a module's is a variable.
                    Some(Found::Module(_)) if path.len() == 1 => {}
                    Some(Found::Module(to) | Found::ItemIn(to)) => _ = references.insert((name.clone(), to)),
                    None => {}
                }
            }
        }
        references
    }

    /// `items` are from `file`, and `folder` holds the files of the module's children.
    fn add(&mut self, name: Segments, items: &[Item], file: &Path, folder: &Path) {
        let mut module = Module::default();
        for item in items {
            match item {
                Item::Mod(child) if is_test_only(child) => {}
                Item::Mod(child) => {
                    let ident = child.ident.to_string();
                    let (path, subfolder) = (joined(&name, &ident), folder.join(&ident));
                    match &child.content {
                        Some((_, items)) => self.add(path, items, file, &subfolder),
                        None => {
                            let file = file_of(child, file, folder);
                            let is_mod_rs = file.ends_with("mod.rs");
                            self.add(
                                path,
                                &parse(&file),
                                &file,
                                file.parent().filter(|_| is_mod_rs).unwrap_or(&subfolder),
                            );
                        }
                    }
                }
                _ => {
                    module.items.extend(defined_by(item));
                    module.visit_item(item);
                }
            }
        }
        self.0.insert(name, module);
    }

    /// Gives `None` for a path into another crate, or to a local variable.
    fn resolve(&self, from: &[String], path: &[String], pending: &mut Vec<Segments>) -> Option<Found> {
        let mut module = from.to_vec();
        for (index, segment) in path.iter().enumerate() {
            match segment.as_str() {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                "self" => {}
                name => match self.look_up(&module, name, index + 1 == path.len(), pending) {
                    Some(Found::Module(inner)) => module = inner,
                    // A macro may have defined it there.
                    None if index > 0 => return Some(Found::ItemIn(module)),
                    other => return other,
                },
            }
        }
        Some(Found::Module(module))
    }

    /// `pending` holds the look-ups under way, as globs may lead back to one of them.
    fn look_up(&self, within: &[String], name: &str, is_last: bool, pending: &mut Vec<Segments>) -> Option<Found> {
        let (module, path) = (&self.0[within], joined(within, name));
        let is_module = self.0.contains_key(&path);
        // A function may share a module's name.
        if module.items.contains(name) && (is_last || !is_module) {
            return Some(Found::ItemIn(within.to_vec()));
        }
        if is_module {
            return Some(Found::Module(path));
        }
        if pending.contains(&path) {
            return None;
        }
        pending.push(path);
        let found = match module.imports.iter().find(|(alias, _)| alias == name) {
            Some((_, target)) => self.resolve(within, target, pending),
            None => module.globs.iter().find_map(|glob| match self.resolve(within, glob, pending)? {
                Found::Module(source) => self.look_up(&source, name, is_last, pending),
                Found::ItemIn(_) => None,
            }),
        };
        pending.pop();
        found
    }
}

impl Module {
    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let (ident, alias) = match tree {
            UseTree::Path(path) => return self.add_use(&joined(prefix, &path.ident.to_string()), &path.tree),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.add_use(prefix, tree)),
            UseTree::Glob(_) => {
                self.paths.insert(prefix.to_vec());
                return self.globs.push(prefix.to_vec());
            }
            UseTree::Name(name) => (name.ident.to_string(), None),
            UseTree::Rename(rename) => (rename.ident.to_string(), Some(rename.rename.to_string())),
        };
        let path = if ident == "self" { prefix.to_vec() } else { joined(prefix, &ident) };
        self.imports.push((alias.unwrap_or_else(|| path.last().unwrap().clone()), path.clone()));
        self.paths.insert(path);
    }

    /// A macro's arguments have no syntax tree, so each run of `name::name` is taken for a path.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Vec::new(), 0);
        for token in tokens {
            if matches!(&token, TokenTree::Punct(punct) if punct.as_char() == ':') {
                colons += 1;
                continue;
            }
            if colons != 2 {
                path.clear();
            }
            colons = 0;
            match token {
                TokenTree::Ident(ident) => path.push(ident.to_string()),
                TokenTree::Group(group) => self.add_tokens(group.stream()),
                _ => path.clear(),
            }
            if path.len() > 1 {
                self.paths.insert(path.clone());
            }
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.add_tokens(call.tokens.clone());
        visit::visit_macro(self, call);
    }

    /// `pub(in crate::a)` uses nothing of `a`.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn joined(path: &[String], name: &str) -> Segments {
    [path, &[name.to_owned()]].concat()
}

fn parse(file: &Path) -> Vec<Item> {
    let text = std::fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", file.display())).items
}

fn file_of(module: &ItemMod, declared_in: &Path, folder: &Path) -> PathBuf {
    for attribute in &module.attrs {
        if let Meta::NameValue(pair) = &attribute.meta
            && pair.path.is_ident("path")
            && let Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) = &pair.value
        {
            return declared_in.with_file_name(path.value());
        }
    }
    let beside = folder.join(format!("{}.rs", module.ident));
    if beside.exists() { beside } else { folder.join(format!("{}/mod.rs", module.ident)) }
}

fn is_test_only(module: &ItemMod) -> bool {
    let mut lists = module.attrs.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}

fn defined_by(item: &Item) -> Option<String> {
    let ident = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(ident.to_string())
}
