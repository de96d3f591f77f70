//! Checks the direction of imports between folders, so that no two folders come to depend on each other.
//!
//! Cargo keeps the crates acyclic. These tables do the same for the folders within a crate. Test code is exempt.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// The modules of one folder. Each row names some of them, and then the others that those may import.
type Table = &'static [(&'static str, &'static str)];

/// Every module of `sched` may also import `text`, `time` and `version`.
const SCHED: Table = &[
    ("text time version", ""),
    ("graph", ""),
    ("pods request", "graph"),
    ("job", "graph pods request"),
    ("matcher", "graph request"),
    ("formats policy", "graph request job matcher"),
    ("plugin", "graph pods job matcher"),
    ("agent", "job"),
    ("rack", "graph request matcher"),
    ("ledger", "graph pods request job matcher policy plugin agent"),
    ("queue", "graph pods job matcher policy ledger"),
    ("allocator", "graph pods request job matcher policy plugin rack ledger queue"),
    ("query", "graph request matcher formats"),
    ("sim", "graph pods request job matcher formats policy plugin agent rack ledger queue allocator query"),
];

/// Every module of `net` may also import the small helpers `clock`, `files`, `heartbeat_interval` and `shared_run`.
const NET: Table = &[
    ("transport clock files heartbeat_interval shared_run", ""),
    ("config throttle", "transport"),
    ("api daemon", "transport config"),
    ("client", "transport config api"),
];

const SERVER: Table = &[
    ("archive graph_file", ""),
    ("handlers", "archive"),
    ("http", "handlers"),
    ("start", "archive handlers graph_file http"),
];

const AGENT: Table = &[("supervisor", ""), ("daemon", "supervisor")];

const CLI: Table = &[
    ("common", ""),
    ("jobs", "common"),
    ("admin setup slurm", "common jobs"),
    ("tools", "common jobs setup"),
];

#[test]
fn no_folder_imports_against_its_table() {
    let mut forbidden = Vec::new();
    forbidden.extend(forbidden_imports("sched/src", "", SCHED, "text time version"));
    forbidden.extend(forbidden_imports("net/src", "", NET, "clock files heartbeat_interval shared_run"));
    forbidden.extend(forbidden_imports("node/server/src", "", SERVER, ""));
    forbidden.extend(forbidden_imports("node/agent/src", "", AGENT, ""));
    forbidden.extend(forbidden_imports("node/src", "cli", CLI, ""));
    assert!(forbidden.is_empty(), "these imports run against the tables in tests/imports.rs: {forbidden:#?}");
}

#[test]
fn every_way_to_name_a_module_is_seen() {
    let code = "use super::super::ledger::Job; // crate::sim\nuse crate::{graph::Graph, queue};\nfn f() { crate::rack::g() }";
    let paths = named_paths(code, &["matcher".into(), "search".into()]);
    let modules = Vec::from_iter(paths.iter().map(|path| path[0].as_str()));
    assert_eq!(modules, ["graph", "queue", "rack", "ledger"]);
}

/// Describes each import that a table forbids among the children of `parent`, which is a module of the crate in
/// `source`, or empty for the crate's root. Any child may import the modules in `for_all`.
fn forbidden_imports(source: &str, parent: &str, table: Table, for_all: &str) -> Vec<String> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(source);
    let mut allowed = BTreeMap::new();
    for (modules, imports) in table {
        for module in modules.split_whitespace() {
            allowed.insert(module, format!("{module} {imports} {for_all}"));
        }
    }
    let exported = root_exports(&source);
    let depth = usize::from(!parent.is_empty());
    let mut forbidden = Vec::new();
    for file in source_files(&source.join(parent)) {
        let module = module_path(file.strip_prefix(&source).unwrap());
        let code = fs::read_to_string(&file).unwrap();
        let Some(child) = module.get(depth) else { continue };
        if is_test_module(&source, &module) {
            continue;
        }
        let Some(may_import) = allowed.get(child.as_str()) else {
            forbidden.push(format!("{} is in no row of the table", file.display()));
            continue;
        };
        for path in named_paths(code.split("#[cfg(test)]\nmod tests {").next().unwrap(), &module) {
            let Some(name) = path.get(depth) else { continue };
            let imported = exported.get(name).unwrap_or(name);
            let is_in_table =
                (parent.is_empty() || path[0] == parent) && allowed.contains_key(imported.as_str());
            if is_in_table && !may_import.split_whitespace().any(|module| module == imported) {
                forbidden.push(format!("{} imports {imported}", module.join("::")));
            }
        }
    }
    forbidden
}

fn source_files(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(source_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

/// The module that a file holds, such as `["queue", "order"]` for `queue/order.rs`.
fn module_path(file: &Path) -> Vec<String> {
    let without_extension = file.with_extension("");
    let names = without_extension.iter().map(|name| name.to_str().unwrap().to_owned());
    names.filter(|name| !["mod", "lib"].contains(&name.as_str())).collect()
}

/// Whether a module, or one that contains it, is declared under `#[cfg(test)]`.
fn is_test_module(source: &Path, module: &[String]) -> bool {
    let mut dir = source.to_owned();
    for name in module {
        let parent =
            fs::read_to_string(dir.join("mod.rs")).or_else(|_| fs::read_to_string(dir.join("lib.rs")));
        if parent.unwrap_or_default().contains(&format!("#[cfg(test)]\nmod {name};")) {
            return true;
        }
        dir.push(name);
    }
    false
}

/// For each name that a crate's root exports from one of its modules, that module.
fn root_exports(source: &Path) -> BTreeMap<String, String> {
    let root = fs::read_to_string(source.join("lib.rs")).unwrap_or_default();
    let mut exported = BTreeMap::new();
    for path in named_paths(&root.replace("use self::", "use crate::"), &[]) {
        exported.insert(path[path.len() - 1].clone(), path[0].clone());
    }
    exported
}

/// Every path in some code of `module` that starts with `crate::` or `super::`, spelled from the crate's root.
fn named_paths(code: &str, module: &[String]) -> Vec<Vec<String>> {
    let lines = Vec::from_iter(code.lines().filter_map(|line| line.split("//").next()));
    let code = lines.join("\n");
    let is_in_path = |character: char| character.is_alphanumeric() || "_:".contains(character);
    let mut paths = Vec::new();
    for (at, _) in code.match_indices("crate::").chain(code.match_indices("super::")) {
        if code[..at].ends_with(is_in_path) {
            continue;
        }
        let rest = &code[at..];
        let (start, after) =
            rest.split_at(rest.find(|character| !is_in_path(character)).unwrap_or(rest.len()));
        let endings = match after.strip_prefix('{') {
            Some(list) if start.ends_with("::") => list.split('}').next().unwrap(),
            _ => "",
        };
        for ending in endings.trim().trim_end_matches(',').split(',') {
            paths.push(resolve(&format!("{start}{}", ending.trim()), module));
        }
    }
    paths
}

fn resolve(path: &str, module: &[String]) -> Vec<String> {
    let mut resolved = module.to_vec();
    for name in path.split("::") {
        match name {
            "crate" => resolved.clear(),
            "super" => _ = resolved.pop(),
            _ => resolved.push(name.to_owned()),
        }
    }
    resolved
}
