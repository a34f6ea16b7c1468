//! Plans from a file.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::lines::Lines;
use super::outcome::Plan;
use super::traffic::Traffic;
use crate::migrate::{Error, unreadable};

pub fn read(path: &Path) -> Result<Plan, Error> {
    let in_file = |why: &dyn std::fmt::Display| unreadable(format!("{}: {why}", path.display()));
    let mut traffic = Traffic::new(None);
    let result = match path == "-" {
        true => feed(io::stdin().lock(), &mut traffic),
        false => File::open(path).and_then(|file| feed(file, &mut traffic)),
    };
    result.map_err(|error| in_file(&error))?;
    if traffic.commands == 0 {
        return Err(in_file(&"no line of it is a command as `redis-cli monitor` prints it"));
    }
    Ok(Plan::new(traffic, None, None))
}

fn feed(mut input: impl Read, traffic: &mut Traffic) -> io::Result<()> {
    // PowerShell saves a program's output as UTF-16, which the decoder tells by its first bytes.
    let (mut decoder, mut lines) = (encoding_rs::UTF_8.new_decoder(), Lines::default());
    let (mut bytes, mut text) = (vec![0; 64 << 10], String::with_capacity(256 << 10));
    loop {
        let length = input.read(&mut bytes)?;
        text.clear();
        let _ = decoder.decode_to_string(&bytes[..length], &mut text, length == 0);
        lines.feed(text.as_bytes(), &mut |line| traffic.observe(line));
        if length == 0 {
            lines.end_line(&mut |line| traffic.observe(line));
            return Ok(());
        }
    }
}
