//! The modules depend one way only, in the order of the table in `docs/architecture.md`.

use std::fs;
use std::path::Path;

const ARCHITECTURE: &str = include_str!("../../docs/architecture.md");

fn sources(directory: &Path) -> String {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths
        .map(|it| if it.is_dir() { sources(&it) } else { fs::read_to_string(it).unwrap() })
        .collect()
}

#[test]
fn a_module_uses_only_those_above_it() {
    let rows = ARCHITECTURE.lines().filter_map(|line| line.strip_prefix("| `")?.split_once("/` |"));
    let modules: Vec<_> = rows.map(|(name, _)| name).filter(|name| *name != "src").collect();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert_eq!(modules.len(), include_str!("../../src/lib.rs").matches("mod ").count());
    for (index, module) in modules.iter().enumerate() {
        let code = sources(&root.join(module));
        assert!(!code.contains("crate::{"), "{module} imports in a way that hides the module");
        let paths = code.split("crate::").skip(1);
        let used: Vec<_> =
            paths.filter_map(|it| it.split(|c| !char::is_alphabetic(c)).next()).collect();
        for below in &modules[index + 1..] {
            assert!(!used.contains(below), "{module} uses {below}");
        }
    }
}
