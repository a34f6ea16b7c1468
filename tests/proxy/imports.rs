//! No file of `src/` depends on itself through others. A re-export counts as the file behind it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Item, ItemMod, ItemUse, UseTree, Visibility};

type Name = Vec<String>;

#[derive(Default)]
struct Module {
    /// What each name that a `use` brings in stands for.
    aliases: BTreeMap<String, Name>,
    globs: Vec<Name>,
    defined: BTreeSet<String>,
    /// The paths in its code.
    mentions: Vec<Name>,
}

impl Module {
    fn import(&mut self, mut path: Name, tree: &UseTree, is_reexport: bool) {
        let (ident, alias) = match tree {
            UseTree::Path(it) => {
                path.push(it.ident.to_string());
                return self.import(path, &it.tree, is_reexport);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|it| self.import(path.clone(), it, is_reexport));
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(it) => (&it.ident, None),
            UseTree::Rename(it) => (&it.ident, Some(it.rename.to_string())),
        };
        path.extend((ident != "self").then(|| ident.to_string()));
        self.mentions.extend((!is_reexport).then(|| path.clone()));
        self.aliases.insert(alias.unwrap_or_else(|| path.last().unwrap().clone()), path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let ident = match item {
            Item::Const(it) => Some(&it.ident),
            Item::Enum(it) => Some(&it.ident),
            Item::Fn(it) => Some(&it.sig.ident),
            Item::Static(it) => Some(&it.ident),
            Item::Struct(it) => Some(&it.ident),
            Item::Trait(it) => Some(&it.ident),
            Item::Type(it) => Some(&it.ident),
            _ => None,
        };
        self.defined.extend(ident.map(ToString::to_string));
        visit::visit_item(self, item);
    }

    /// Only tests are modules within a file.
    fn visit_item_mod(&mut self, _: &ItemMod) {}

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.import(Vec::new(), &item.tree, !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.mentions.push(path.segments.iter().map(|it| it.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

#[derive(Default)]
struct Crate(BTreeMap<Name, Module>);

impl Crate {
    fn add(&mut self, name: Name, code: &str) {
        self.0.entry(name).or_default().visit_file(&syn::parse_file(code).unwrap());
    }

    fn add_all(&mut self, directory: &Path, parent: &[String]) {
        for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            let stem = path.file_stem().unwrap().to_str().unwrap();
            let mut name = parent.to_vec();
            name.extend((!matches!(stem, "mod" | "lib")).then(|| stem.to_owned()));
            if path.is_dir() {
                self.add_all(&path, &name);
            } else if path.extension().is_some_and(|it| it == "rs") {
                self.add(name, &fs::read_to_string(&path).unwrap());
            }
        }
    }

    /// The module that a path leads to, and whether it names an item there.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<(Name, bool)> {
        let Some((first, rest)) = path.split_first() else { return Some((from.to_vec(), false)) };
        let (module, child) = (&self.0[from], [from, &path[..1]].concat());
        match first.as_str() {
            "crate" => self.resolve(&[], rest),
            "self" => self.resolve(from, rest),
            "super" => self.resolve(&from[..from.len() - 1], rest),
            _ if !rest.is_empty() && self.0.contains_key(&child) => self.resolve(&child, rest),
            _ if module.defined.contains(first) => Some((from.to_vec(), true)),
            _ => match module
                .aliases
                .get(first)
                .filter(|it| it[0] != *first || self.0.contains_key(&child))
            {
                Some(alias) => self.resolve(from, &[alias, rest].concat()),
                None if self.0.contains_key(&child) => Some((child, false)),
                None => module.globs.iter().find_map(|glob| {
                    let source = [from, glob].concat();
                    self.0.contains_key(&source).then(|| self.resolve(&source, path))?
                }),
            },
        }
    }

    /// The files that are on a circle, each with the files of circles that it uses.
    fn circles(&self) -> BTreeMap<String, BTreeSet<String>> {
        let uses = |name: &Name, module: &Module| {
            let found = module.mentions.iter().filter_map(|path| self.resolve(name, path));
            let others = found.filter(|(it, is_item)| *is_item && it != name);
            others.map(|(it, _)| it.join("/")).collect::<BTreeSet<_>>()
        };
        let mut graph: BTreeMap<_, _> =
            self.0.iter().map(|(name, module)| (name.join("/"), uses(name, module))).collect();
        loop {
            let (before, used) =
                (graph.clone(), BTreeSet::from_iter(graph.values().flatten().cloned()));
            graph.retain(|name, uses| {
                uses.retain(|it| before.contains_key(it));
                !uses.is_empty() && used.contains(name)
            });
            if graph == before {
                return graph;
            }
        }
    }
}

#[test]
fn imports_form_no_circle() {
    let mut sources = Crate::default();
    sources.add_all(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
    assert!(sources.0.len() > 100);
    let circles = sources.circles();
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn a_circle_through_a_reexport_or_a_path_is_found() {
    let circles = |second: &str| {
        let mut sources = Crate::default();
        sources.add(vec![], "mod a; mod b; pub use a::A; pub use b::*;");
        sources.add(vec!["a".into()], "use super::B; pub struct A(B);");
        sources.add(vec!["b".into()], &format!("pub struct B; {second}"));
        Vec::from_iter(sources.circles().into_keys())
    };
    assert_eq!(circles(""), [""; 0]);
    assert_eq!(circles("use crate::{A as C};"), ["a", "b"]);
    assert_eq!(circles("use crate::a; fn f() { a::A::new(); }"), ["a", "b"]);
}
