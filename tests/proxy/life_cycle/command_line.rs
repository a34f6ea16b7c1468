//! Completions, the version, and starts that go wrong.

use std::ffi::OsStr;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::process;

use super::*;

fn output_of(args: &[&str]) -> String {
    let run = Launcher::new().args(args).run();
    assert!(run.wait_for_exit().success());
    run.stdout()
}

#[test]
fn bash_completes_subcommands_and_flags() {
    let script = output_of(&["completions", "bash"]);
    for (words, expected) in [("che", "check"), ("check --se", "--seed")] {
        let typed = format!(
            r#"COMP_WORDS=(slotmux {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _slotmux slotmux "${{COMP_WORDS[COMP_CWORD]}}" "${{COMP_WORDS[COMP_CWORD - 1]}}"
            printf %s "${{COMPREPLY[*]}}""#
        );
        let input = format!("{script}\n{typed}");
        assert_eq!(run_program(&mut process::Command::new("bash"), input.as_bytes()), expected);
    }
}

#[test]
fn the_version_is_the_crates() {
    assert_eq!(output_of(&["--version"]).trim(), concat!("slotmux ", env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_start_without_a_seed_says_what_to_do() {
    assert!(fails_to_start(Launcher::new()).contains("--seed"));
}

#[test]
fn only_the_proxys_own_variables_must_be_text() {
    let not_text = OsStr::from_bytes(b"\xff");
    assert!(fails_to_start(Launcher::new().env("OTHER", not_text)).contains("--seed"));
    let line = fails_to_start(Launcher::new().env("SLOTMUX_SEED", not_text));
    assert!(line.contains("SLOTMUX_SEED: expected UTF-8"), "{line}");
}

#[test]
fn an_admin_port_that_is_taken_is_explained() {
    let (taken, dead) = (TcpListener::bind("127.0.0.1:0").unwrap(), Port::reserve().unwrap());
    let address = taken.local_addr().unwrap().to_string();
    let run =
        Launcher::new().seed(dead.address()).args(["--listen", "0", "--admin", &address]).run();
    assert_eq!(run.wait_for_exit().code(), Some(1));
    assert!(run.log().starts_with(&format!("error: admin: cannot listen on {address}")));
}
