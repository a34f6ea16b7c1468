//! Loading as a whole: layers, file variations, messages, and the documents that list the keys.

use std::time::Duration;

use clap::Args;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::draft::Draft;
use super::keys::{self, KEYS};
use super::load::variable_for;
use super::*;

const EXAMPLE: &str = include_str!("../../config/slotmux.yaml");
const REFERENCE: &str = include_str!("../../docs/configuration.md");

/// Errors lose the file's name, so those of the file start with their line.
fn load(content: impl AsRef<[u8]>, env: &[(&str, &str)], flags: Flags) -> Result<Settings, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    let path = file.path().to_str().unwrap();
    let env = env
        .iter()
        .chain(&[("SLOTMUX_CONFIG", path)])
        .map(|&(name, text)| (name.into(), text.into()))
        .collect();
    let loaded = flags.load_over(Draft::default(), env);
    loaded.map_err(|error| error.to_string().replace(&format!("{path}:"), ""))
}

fn with_variables(content: &str, env: &[(&str, &str)]) -> Result<Settings, String> {
    load(content, env, Flags::default())
}

pub(super) fn parsed(content: &str) -> Settings {
    with_variables(content, &[]).unwrap()
}

pub(super) fn problem(content: &str) -> String {
    with_variables(content, &[]).unwrap_err()
}

#[test]
fn the_example_file_shows_every_key_at_its_default() {
    assert_eq!(parsed(EXAMPLE), Settings::default());
    for key in KEYS {
        let name = key.path.rsplit('.').next().unwrap();
        assert!(EXAMPLE.contains(&format!("{name}:")), "{}", key.path);
    }
}

#[test]
fn the_reference_has_every_key_with_its_variable_and_default() {
    let mut documented = 0;
    for row in REFERENCE.lines().filter(|line| line.starts_with("| `")) {
        let cells: Vec<&str> = row.split('|').map(|cell| cell.trim().trim_matches('`')).collect();
        let ["", path, variable, default, _, ""] = cells[..] else {
            continue;
        };
        assert_eq!(variable_for(keys::find(path).expect(path).path), variable);
        if default != "none" {
            assert_eq!(parsed(&format!("{path}: {default}")), Settings::default(), "{path}");
        }
        documented += 1;
    }
    assert_eq!(documented, KEYS.len());
}

#[test]
fn the_reference_has_every_flag_with_its_variable() {
    for argument in Flags::augment_args(clap::Command::new("slotmux")).get_arguments() {
        let flag = argument.get_long().unwrap();
        let row = REFERENCE.lines().find(|line| line.starts_with(&format!("| `--{flag} ")));
        assert!(row.expect(flag).contains(&format!("`{}`", variable_for(flag))));
    }
}

#[test]
fn empty_files_sections_and_values_keep_the_defaults() {
    for content in [
        "",
        "\n",
        "# nothing\n",
        "---\n",
        "{}",
        "cluster:\nlog: ~\ndrain:",
        "clients: {password: ''}",
    ] {
        assert_eq!(parsed(content), Settings::default(), "{content:?}");
    }
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let content = "drain: 3S\nclients:\n  password: pässword\n  buffer_limit: 1MB\n";
    let expected = parsed(content);
    assert_eq!(expected.drain, Duration::from_secs(3));
    assert_eq!(expected.clients.buffer_limit, 1 << 20);
    let windows = format!("\u{feff}{}", content.replace('\n', "\r\n"));
    assert_eq!(parsed(&windows), expected);
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(load(utf16, &[], Flags::default()), Ok(expected));
    let latin1 = load(b"clients:\n  password: p\xe4ss", &[], Flags::default());
    assert_eq!(latin1.unwrap_err(), "2: expected UTF-8 text");
}

#[test]
fn passwords_are_kept_as_written() {
    for password in ["007", "1e3", "0x1F", "1.50", "+1", "True", ".inf", &"9".repeat(30)] {
        let settings = parsed(&format!(
            "cluster:\n  password: &shared {password}\nclients:\n  password: *shared"
        ));
        assert_eq!(settings.cluster.password, Some(Secret::Inline(password.into())));
        assert_eq!(settings.clients.password, settings.cluster.password);
    }
    let settings = with_variables("", &[("SLOTMUX_CLUSTER_PASSWORD", " [#a, 'b ")]).unwrap();
    assert_eq!(settings.cluster.password, Some(Secret::Inline(" [#a, 'b ".into())));
}

#[test]
fn loose_yaml_reads_as_in_other_programs() {
    let expected = parsed("{listen: [1, 2], clients: {password: 'null'}}");
    for content in [
        "listen: [\n1,\n2,\n]\nclients:\n  password: |\n    null",
        "listen: [1, 2]# é\nclients:\n  password: 'null'#",
        "%YAML 1.1\n---\nlisten:\t[1, 2]\nclients: {password: !!str null}\n...\n",
        "{\n\t\"listen\": [1, 2],\n\t\"clients\": {\"password\":\"null\"}\n}",
    ] {
        assert_eq!(parsed(content), expected, "{content:?}");
    }
}

#[test]
fn flags_override_variables_which_override_the_file() {
    let content = "workers: 1\nadmin: 1\ndrain: 1s\ncluster: {seeds: 'redis://:old@file'}";
    let env = [
        ("SLOTMUX_WORKERS", "2"),
        ("SLOTMUX_ADMIN", "off"),
        ("SLOTMUX_SEED", "a:1,b:2"),
        ("SLOTMUX_HOT_KEYS", "copies"),
        ("SLOTMUX_DRAIN", ""),
        ("SLOTMUX_PORT", "tcp://10.0.0.1:6379"),
    ];
    let flags = Flags {
        workers: Some("3".into()),
        listen: vec!["7000".into(), "unix:/run/a.sock".into()],
        ..Flags::default()
    };
    let expected = "{workers: 3, admin: off, drain: 1s, cluster: {seeds: [a:1, b:2]},
                     hot_keys: {mode: copies}, listen: [7000, 'unix:/run/a.sock']}";
    assert_eq!(load(content, &env, flags), Ok(parsed(expected)));
}

#[test]
fn the_demo_has_a_default_port_of_its_own() {
    let listen = |listen| Flags { listen, ..Flags::default() }.load_for_demo(6380).unwrap().listen;
    assert_eq!(listen(vec![]), parsed("listen: 6380").listen);
    assert_eq!(listen(vec!["1".into()]), parsed("listen: 1").listen);
}

#[test]
fn variables_carry_lists_maps_and_pins() {
    let env = [
        ("SLOTMUX_HOT_KEYS_ALWAYS", "[ab]*, c"),
        ("SLOTMUX_HOT_KEYS_NEVER", r#"["a,b"]"#),
        ("SLOTMUX_CLUSTER_ADDRESS_MAP", "{a:1: b:2}"),
        ("SLOTMUX_KEYSPACE_PINS", "[{name: bull, database: 2, prefixes: 'bull:'}]"),
    ];
    let settings = with_variables("", &env).unwrap();
    assert_eq!(settings.hot_keys.always, [&b"[ab]*"[..], b"c"]);
    assert_eq!(settings.hot_keys.never, [b"a,b"]);
    assert_eq!(settings.cluster.address_map[&"a:1".parse().unwrap()].to_string(), "b:2");
    assert_eq!(settings.keyspace.names.stored(2, b"bull:1"), &b"__slotmux:{bull}:2:bull:1"[..]);
}

#[test]
fn tls_keys_combine_across_layers_and_the_switch_wins() {
    let key = ("SLOTMUX_CLIENTS_TLS_KEY_FILE", "k");
    let tls = |env| with_variables("clients: {tls: {cert_file: c}}", env).unwrap().clients.tls;
    let expected = ClientTls { cert_file: "c".into(), key_file: "k".into(), ca_file: None };
    let (only_key, switched_off) = ([key], [key, ("SLOTMUX_CLIENTS_TLS", "off")]);
    assert_eq!(tls(&only_key[..]), Some(expected));
    assert_eq!(tls(&switched_off[..]), None);
    let implied = with_variables("", &[("SLOTMUX_CLUSTER_TLS_CA_FILE", "ca")]);
    assert_eq!(implied, Ok(parsed("cluster: {tls: {ca_file: ca}}")));
}

#[test]
fn a_password_file_replaces_a_password_from_a_lower_layer() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "new\n").unwrap();
    let env = [("SLOTMUX_CLIENTS_PASSWORD_FILE", file.path().to_str().unwrap())];
    let settings = with_variables("clients: {password: old}", &env).unwrap();
    assert_eq!(settings.clients.password.unwrap().read().unwrap(), b"new");
}

#[test]
fn mistakes_give_the_line_the_key_and_what_was_expected() {
    for (content, start) in [
        ("\nlisten:\n- 1\n- nowhere", "4: listen: expected ip:port"),
        ("listen: []", "1: listen: expected at least one"),
        ("workers: 0", "1: workers: expected auto or a whole number from 1 to 1024, found \"0\""),
        ("log:\n  level: loud", "2: log.level: expected one of error, warn, info"),
        (
            "log:\n  level: info\n  colour: red",
            "3: log.colour: unknown key; expected one of level, format",
        ),
        ("log:\n  level: info\n  level: warn", "3: log.level: expected each key once"),
        ("log:\ndrain: 1s\nlog:", "3: log: expected each key once"),
        ("\n\nlog: debug", "3: log: expected `key: value` pairs"),
        ("- a", "1: expected `key: value` pairs"),
        ("drain: 1s\n---\ndrain: 2s", "2: expected valid YAML: found more than one document"),
        ("\nlisten: &a [*a]", "2: expected valid YAML"),
        ("log:\n\tlevel: info", "2: expected valid YAML"),
        ("log:\n  level: info\n\n\tformat: text", "4: expected valid YAML"),
        ("cluster:\n  timeout: 15", "2: cluster.timeout: expected a duration with a unit"),
        ("cluster:\n  refresh: 0s", "2: cluster.refresh: expected a duration of at least 1ms"),
        ("batch_interval: 3ms", "1: batch_interval: expected a duration of at most 2ms"),
        ("cluster:\n  address_map:\n    a:1: b", "3: cluster.address_map: expected host:port"),
        ("cluster:\n  tls:\n    cert_file: c", "2: cluster.tls: expected both"),
        ("cluster:\n  password_file: ./missing", "2: cluster.password_file: cannot read ./missing"),
        ("clients:\n  tls: true", "2: clients.tls: expected both"),
        (
            "clients:\n  password: a\n  password_file: b",
            "3: clients.password_file: expected clients.password from one",
        ),
        ("clients:\n  auth: cluster\n  password: a", "3: clients.password: expected none"),
        (
            "keyspace:\n  pins:\n  - name: a\n  - name: b",
            "4: keyspace.pins: pins \"a\" and \"b\" overlap",
        ),
        (
            "keyspace:\n  pins:\n  - name: a\n    groups:\n    - 'a:*'\n    - 'b:*:*'",
            "6: keyspace.pins: expected a group pattern with exactly one `*`",
        ),
        (
            "keyspace:\n  pins:\n  - {name: a, groups: []}",
            "3: keyspace.pins: expected a group pattern",
        ),
        (
            "keyspace:\n  pins:\n  - {name: a, groups: ['a:*:', 'a:b*']}",
            "3: keyspace.pins: the group pattern \"a:*:\" overlaps",
        ),
        (
            "keyspace:\n  pins:\n  - {name: a, database: 16}",
            "3: keyspace.pins: expected a database below",
        ),
        (
            "keyspace:\n  pins:\n  - name: a\n    prefix: b",
            "4: keyspace.pins: expected one of name",
        ),
        (
            "keyspace:\n  pins:\n  - name: a\n    prefixes:\n    - a:",
            "5: keyspace.pins: expected text, in quotes",
        ),
    ] {
        let problem = problem(content);
        assert!(problem.starts_with(start), "{content:?} gave {problem}");
    }
}

#[test]
fn mistakes_outside_the_file_name_their_variable_or_flag() {
    let problem = with_variables("", &[("SLOTMUX_CLIENTS_MAX", "lots")]).unwrap_err();
    assert!(problem.starts_with("SLOTMUX_CLIENTS_MAX: clients.max: expected a whole"), "{problem}");
    let problem = with_variables("", &[("SLOTMUX_SEED", "a:1"), ("SLOTMUX_CLUSTER_SEEDS", "b:1")])
        .unwrap_err();
    assert!(problem.ends_with("SLOTMUX_CLUSTER_SEEDS gives it too"), "{problem}");
    let problem =
        load("", &[], Flags { hot_keys: Some("on".into()), ..Flags::default() }).unwrap_err();
    assert!(problem.starts_with("--hot-keys: hot_keys.mode: expected one of off"), "{problem}");
    let problem =
        load("", &[], Flags { config: Some("./missing".into()), ..Flags::default() }).unwrap_err();
    assert!(problem.starts_with("./missing: cannot read"), "{problem}");
}

#[test]
fn atomic_keys_can_be_turned_off_by_name_and_take_no_globs() {
    assert_eq!(parsed("keyspace: {atomic: off}"), Settings::default());
    assert!(problem("keyspace: {atomic: [{prefixes: ['account:*']}]}").contains("not globs"));
}

#[test]
fn a_mistyped_password_is_never_repeated() {
    for content in [
        "cluster:\n  password:hunter2",
        "cluster: {password:hunter2}",
        "cluster:\n  passwd: hunter2",
        "cluster:\n  password: [hunter2]",
        "cluster:\n  password: !hunter2",
        "cluster:\n  password: *hunter2",
        "cluster:\n  password: &hunter2!\n  hold: 1s",
        "cluster:\n  password: 'hunter2",
        "cluster:\n  hold: 1s\n    password:hunter2",
        "listen: redis://:hunter2@a",
    ] {
        let problem = problem(content);
        assert!(!problem.contains("hunter"), "{problem}");
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 1000,
        rng_seed: RngSeed::Fixed(6379),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_value_is_accepted_or_refused_in_one_line(
        path in select(KEYS.iter().map(|key| key.path).collect::<Vec<_>>()),
        value in r#"([-\[\]{}:,&*!?"' \n]|é|a|1|kb|name|: ){0,8}"#,
    ) {
        if let Err(problem) = with_variables(&format!("{path}: {value}"), &[]) {
            prop_assert_eq!(problem.lines().count(), 1, "{}", problem);
        }
    }
}
