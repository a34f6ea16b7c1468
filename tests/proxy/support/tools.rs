//! The command-line programs that come with the server.

use std::io::{Seek, Write};
use std::net::SocketAddr;
use std::process;

use slotmux::demo::companion_binary;

/// `redis-cli` or `valkey-cli`, aimed at `address`.
pub fn redis_cli(address: SocketAddr) -> process::Command {
    aimed("cli", address)
}

/// `redis-benchmark` or `valkey-benchmark`, aimed at `address`.
pub fn redis_benchmark(address: SocketAddr) -> process::Command {
    aimed("benchmark", address)
}

/// Runs a program that must succeed, and returns its standard output and standard error.
#[track_caller]
pub fn run_program(command: &mut process::Command, input: &[u8]) -> String {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input).unwrap();
    stdin.rewind().unwrap();
    let output = match command.stdin(stdin).output() {
        Ok(output) => output,
        Err(error) => panic!("cannot run {command:?}: {error}"),
    };
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} ended with {}:\n{text}", output.status);
    text
}

fn aimed(tool: &str, address: SocketAddr) -> process::Command {
    let mut command = process::Command::new(companion_binary(tool).unwrap());
    command.args(["-h", &address.ip().to_string(), "-p", &address.port().to_string()]);
    command
}

#[track_caller]
pub fn assert_says(output: &str, text: &str) {
    assert!(output.contains(text), "expected {text:?} in:\n{output}");
}
