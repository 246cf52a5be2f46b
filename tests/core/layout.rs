//! The layout rules of `src` that the compiler does not check.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};

/// The segments of a path. For a module, they start after `crate`.
type Segments = Vec<String>;

/// For each file, the other files that define what it uses.
type ImportGraph = BTreeMap<String, BTreeSet<String>>;

#[derive(Default)]
struct Module {
    /// Relative to `src`.
    file: String,
    /// In order of declaration.
    children: Vec<String>,
    /// The full path of each name that a `use` brings into scope.
    imports: BTreeMap<String, Segments>,
    /// Every path that the module mentions, as written.
    used_paths: Vec<Segments>,
}

/// The modules of a crate, except those that only tests compile.
struct ModuleTree {
    modules: BTreeMap<Segments, Module>,
    current_path: Segments,
    /// Takes a path relative to `src`.
    read_file: fn(&str) -> Option<String>,
}

impl ModuleTree {
    fn parse_crate(read_file: fn(&str) -> Option<String>) -> Self {
        let mut tree = Self {
            modules: BTreeMap::new(),
            current_path: Vec::new(),
            read_file,
        };
        tree.parse_file(["lib.rs".into()]);
        tree
    }

    fn parse_source() -> Self {
        Self::parse_crate(|file| {
            fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(file)).ok()
        })
    }

    /// Parses the first of `candidates` that exists as the current module.
    fn parse_file(&mut self, candidates: impl IntoIterator<Item = String>) {
        let source = candidates
            .into_iter()
            .find_map(|file| Some(((self.read_file)(&file)?, file)));
        let (text, file) =
            source.unwrap_or_else(|| panic!("no file for module {:?}", self.current_path));
        self.current_module_mut().file = file;
        self.visit_file(&syn::parse_file(&text).unwrap());
    }

    fn current_module_mut(&mut self) -> &mut Module {
        self.modules.entry(self.current_path.clone()).or_default()
    }

    fn add_imports(&mut self, mut path: Segments, tree: &syn::UseTree) {
        let (ident, alias) = match tree {
            syn::UseTree::Path(inner) => {
                path.push(inner.ident.to_string());
                return self.add_imports(path, &inner.tree);
            }
            syn::UseTree::Group(group) => {
                for item in &group.items {
                    self.add_imports(path.clone(), item);
                }
                return;
            }
            syn::UseTree::Glob(_) => return self.current_module_mut().used_paths.push(path),
            syn::UseTree::Name(name) => (&name.ident, None),
            syn::UseTree::Rename(use_rename) => {
                (&use_rename.ident, Some(use_rename.rename.to_string()))
            }
        };
        if ident != "self" {
            path.push(ident.to_string());
        }
        let name = alias.unwrap_or_else(|| path.last().unwrap().clone());
        // `use name::name` must not resolve through itself.
        if name != path[0] {
            self.current_module_mut().imports.insert(name, path.clone());
        }
        self.current_module_mut().used_paths.push(path);
    }

    /// Returns the module that `path` names, or that defines the item that it names. It follows
    /// re-exports. `None` if the path is in another crate, or starts with a local name.
    fn resolve_path(&self, scope: &[String], path: &[String]) -> Option<Segments> {
        let mut resolved_path = scope.to_vec();
        for (index, segment) in path.iter().enumerate() {
            let module = &self.modules[&resolved_path];
            match segment.as_str() {
                "crate" => resolved_path.clear(),
                "self" => {}
                "super" => _ = resolved_path.pop(),
                _ if module.children.contains(segment) => resolved_path.push(segment.clone()),
                _ if let Some(import) = module.imports.get(segment) => {
                    return self
                        .resolve_path(&resolved_path, &[import, &path[index + 1..]].concat());
                }
                _ => return (index > 0).then_some(resolved_path),
            }
        }
        Some(resolved_path)
    }

    /// Each pair of a module and a module that defines something that it uses.
    fn list_dependencies(&self) -> BTreeSet<(Segments, Segments)> {
        let mut dependencies = BTreeSet::new();
        for (scope, module) in &self.modules {
            let targets = module
                .used_paths
                .iter()
                .filter_map(|path| self.resolve_path(scope, path));
            dependencies.extend(targets.map(|target| (scope.clone(), target)));
        }
        dependencies
    }

    /// Returns the shortest cycle through each file that is in one, as `a.rs -> b.rs -> a.rs`.
    fn find_import_cycles(&self) -> Vec<String> {
        let mut graph = ImportGraph::new();
        for (source, target) in self.list_dependencies() {
            let source_file = &self.modules[&source].file;
            let target_file = &self.modules[&target].file;
            if source_file != target_file {
                graph
                    .entry(source_file.clone())
                    .or_default()
                    .insert(target_file.clone());
            }
        }
        graph
            .keys()
            .filter_map(|file| find_shortest_cycle(&graph, file))
            .collect()
    }

    /// Returns each use of a top-level module by one that `lib.rs` declares before it.
    fn find_layer_violations(&self) -> Vec<String> {
        let layers = &self.modules[&Vec::new()].children;
        let get_layer_index =
            |path: &Segments| layers.iter().position(|layer| Some(layer) == path.first());
        let mut violations = Vec::new();
        for (source, target) in self.list_dependencies() {
            if !source.is_empty() && get_layer_index(&source) < get_layer_index(&target) {
                violations.push(format!(
                    "{} uses {}",
                    self.modules[&source].file, self.modules[&target].file
                ));
            }
        }
        violations
    }
}

fn find_shortest_cycle(graph: &ImportGraph, start: &str) -> Option<String> {
    let mut visited_modules = BTreeSet::new();
    let mut queue = VecDeque::from([(start, start.to_owned())]);
    while let Some((file, chain)) = queue.pop_front() {
        for target in graph.get(file).into_iter().flatten() {
            let chain = format!("{chain} -> {target}");
            if target == start {
                return Some(chain);
            }
            if visited_modules.insert(target) {
                queue.push_back((target, chain));
            }
        }
    }
    None
}

fn is_test_only(attribute: &syn::Attribute) -> bool {
    matches!(
        &attribute.meta,
        syn::Meta::List(list) if list.path.is_ident("cfg") && list.tokens.to_string() == "test",
    )
}

impl Visit<'_> for ModuleTree {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.attrs.iter().any(is_test_only) {
            return;
        }
        let parent_file = self.current_module_mut().file.clone();
        self.current_module_mut()
            .children
            .push(item.ident.to_string());
        self.current_path.push(item.ident.to_string());
        if item.content.is_some() {
            self.current_module_mut().file = parent_file;
            visit::visit_item_mod(self, item);
        } else {
            let stem = self.current_path.join("/");
            self.parse_file([format!("{stem}.rs"), format!("{stem}/mod.rs")]);
        }
        self.current_path.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_imports(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A single segment is local, or was imported by a `use`.
        if path.segments.len() > 1 {
            self.current_module_mut().used_paths.push(
                path.segments
                    .iter()
                    .map(|segment| segment.ident.to_string())
                    .collect(),
            );
        }
        visit::visit_path(self, path);
    }

    /// `syn` does not parse a macro's arguments, so this searches their text for paths.
    fn visit_macro(&mut self, invocation: &syn::Macro) {
        self.visit_path(&invocation.path);
        let text = invocation.tokens.to_string().replace(" :: ", "::");
        let words =
            text.split(|character: char| !character.is_alphanumeric() && !"_:".contains(character));
        for path in words.filter(|word| word.contains("::")) {
            self.current_module_mut()
                .used_paths
                .push(path.split("::").map(String::from).collect());
        }
    }

    /// The path in `pub(in path)` is not an import.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

#[test]
fn files_have_no_import_cycle() {
    let cycles = ModuleTree::parse_source().find_import_cycles();
    assert!(cycles.is_empty(), "import cycles:\n{}", cycles.join("\n"));
}

#[test]
fn modules_use_only_earlier_layers() {
    let violations = ModuleTree::parse_source().find_layer_violations();
    assert!(
        violations.is_empty(),
        "uses of a module that is later in lib.rs:\n{}",
        violations.join("\n")
    );
}

#[test]
fn checks_follow_reexports_and_inline_paths() {
    let tree = ModuleTree::parse_crate(|file| {
        let text = match file {
            "lib.rs" => "mod low; mod high;",
            "low/mod.rs" => {
                "mod a; mod b; mod c; pub use b::B as Alias; pub use c::C; pub struct Parent;"
            }
            "low/a.rs" => {
                "use super::Alias; pub struct A; #[cfg(test)] mod tests { use crate::high::High; }"
            }
            "low/b.rs" => {
                "pub(in crate::low) struct B; fn run() { assert!(super::a::A::is_valid()); }"
            }
            "low/c.rs" => "use super::{Parent}; pub struct C(Vec<crate::high::High>);",
            "high.rs" => "use std::fmt; pub struct High;",
            _ => return None,
        };
        Some(text.into())
    });
    let expected_cycles = [
        "low/a.rs -> low/b.rs -> low/a.rs",
        "low/b.rs -> low/a.rs -> low/b.rs",
        "low/c.rs -> low/mod.rs -> low/c.rs",
        "low/mod.rs -> low/c.rs -> low/mod.rs",
    ];
    assert_eq!(tree.find_import_cycles(), expected_cycles);
    assert_eq!(tree.find_layer_violations(), ["low/c.rs uses high.rs"]);
}
