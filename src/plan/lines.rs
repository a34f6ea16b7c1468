//! Reads MONITOR output, such as `1700000000.123456 [0 10.0.0.7:51234] "set" "a" "b\n"`.
//!
//! It takes the bytes in pieces of any size, and holds only the start of each argument, so a line
//! with a huge value costs no memory.

use memchr::{memchr, memchr2};

const LONGEST_HEADER: usize = 256;
/// The rest of an argument is replaced by a digest, so that different keys stay different.
const LONGEST_ARGUMENT: usize = 400;
const LONGEST_LINE: usize = 8 << 20;
/// What an argument is taken to cost beside its bytes, here and later.
const ARGUMENT_OVERHEAD: usize = 32;

pub struct Line<'a> {
    pub seconds: f64,
    pub db: u32,
    /// An address, or `lua` for a command of a script.
    pub client: &'a [u8],
    pub args: Vec<&'a [u8]>,
    /// The length of the arguments as they were sent.
    pub size: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Header,
    InArgument,
    Escape,
    /// With the first digit, once it is there.
    Hex(Option<u8>),
    BetweenArguments,
    Broken,
}

#[derive(Default)]
pub struct Lines {
    state: State,
    /// Of lines that have ended.
    count: u64,
    header: Vec<u8>,
    text: Vec<u8>,
    ends: Vec<usize>,
    size: u64,
    /// Of what was left out of the current argument.
    digest: Option<u64>,
}

impl Lines {
    /// Calls `visit` for each line that ends: with the number of one that cannot be read.
    pub fn feed(&mut self, mut bytes: &[u8], visit: &mut impl FnMut(Result<Line<'_>, u64>)) {
        while let Some(end) = memchr(b'\n', bytes) {
            self.take(&bytes[..end]);
            self.end_line(visit);
            bytes = &bytes[end + 1..];
        }
        self.take(bytes);
    }

    /// Call it also at the end of the input, whose last line may lack its line end.
    pub fn end_line(&mut self, visit: &mut impl FnMut(Result<Line<'_>, u64>)) {
        self.count += 1;
        let header = self.header.trim_ascii();
        let header = header.strip_prefix(b"+").unwrap_or(header);
        match self.state {
            State::Header if matches!(header, b"" | b"OK") => {}
            State::BetweenArguments => visit(self.line(header).ok_or(self.count)),
            _ => visit(Err(self.count)),
        }
        (self.state, self.size, self.digest) = Default::default();
        self.header.clear();
        self.text.clear();
        self.ends.clear();
    }

    fn line<'a>(&'a self, header: &'a [u8]) -> Option<Line<'a>> {
        let (seconds, origin) = str::from_utf8(header).ok()?.strip_suffix(']')?.split_once(" [")?;
        let (db, client) = origin.split_once(' ')?;
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        Some(Line {
            seconds: seconds.parse().ok().filter(|seconds: &f64| seconds.is_finite())?,
            db: db.parse().ok().filter(|db| *db < i32::MAX as u32)?,
            client: client.as_bytes(),
            args: starts.zip(&self.ends).map(|(start, end)| &self.text[start..*end]).collect(),
            size: self.size,
        })
    }

    fn take(&mut self, mut bytes: &[u8]) {
        while let Some(&byte) = bytes.first() {
            let mut used = 1;
            self.state = match (self.state, byte) {
                (State::Broken, _) => return,
                (State::Header | State::BetweenArguments, b'"') => State::InArgument,
                (State::Header, _) => {
                    used = memchr(b'"', bytes).unwrap_or(bytes.len());
                    self.header.extend_from_slice(&bytes[..used.min(LONGEST_HEADER + 1)]);
                    if self.header.len() > LONGEST_HEADER { State::Broken } else { State::Header }
                }
                (State::BetweenArguments, b' ' | b'\r') => State::BetweenArguments,
                (State::BetweenArguments, _) => State::Broken,
                (State::InArgument, b'"') => self.end_argument(),
                (State::InArgument, b'\\') => State::Escape,
                (State::InArgument, _) => {
                    used = memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len());
                    self.push(&bytes[..used])
                }
                (State::Escape, b'x') => State::Hex(None),
                (State::Escape, _) => match memchr(byte, b"nrtab\"\\") {
                    Some(index) => self.push(&b"\n\r\t\x07\x08\"\\"[index..=index]),
                    None => State::Broken,
                },
                (State::Hex(first), _) => match (first, char::from(byte).to_digit(16)) {
                    (_, None) => State::Broken,
                    (None, Some(digit)) => State::Hex(Some(digit as u8)),
                    (Some(first), Some(digit)) => self.push(&[first << 4 | digit as u8]),
                },
            };
            bytes = &bytes[used..];
        }
    }

    fn push(&mut self, bytes: &[u8]) -> State {
        let room = LONGEST_ARGUMENT - (self.text.len() - self.ends.last().unwrap_or(&0));
        let (kept, rest) = bytes.split_at(room.min(bytes.len()));
        self.text.extend_from_slice(kept);
        if !rest.is_empty() {
            let add =
                |digest: u64, byte: &u8| (digest ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
            self.digest = Some(rest.iter().fold(self.digest.unwrap_or(1), add));
        }
        self.size += bytes.len() as u64;
        State::InArgument
    }

    fn end_argument(&mut self) -> State {
        if let Some(digest) = self.digest.take() {
            self.text.extend_from_slice(format!("…{digest:016x}").as_bytes());
        }
        self.ends.push(self.text.len());
        let is_too_long = self.text.len() + self.ends.len() * ARGUMENT_OVERHEAD > LONGEST_LINE;
        if is_too_long { State::Broken } else { State::BetweenArguments }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &[u8], piece: usize) -> Vec<String> {
        let (mut lines, mut seen) = (Lines::default(), Vec::new());
        let mut visit = |line: Result<Line<'_>, u64>| {
            seen.push(line.map_or_else(
                |number| format!("line {number}"),
                |it| {
                    format!(
                        "{} {} {}",
                        it.db,
                        it.client.escape_ascii(),
                        it.args.join(&b'|').escape_ascii()
                    )
                },
            ));
        };
        text.chunks(piece).for_each(|bytes| lines.feed(bytes, &mut visit));
        lines.end_line(&mut visit);
        seen
    }

    #[test]
    fn lines_read_the_same_in_pieces_of_any_size() {
        let text = b"OK\r\n+1.5 [0 [::1]:7] \"set\" \"a\\\" \\\\\" \"\\xff\\n\" \"\"\r\n\nnoise\n\
                     2.0 [15 unix:/a b] \"ping\"\n2.0 [0 lua] \"get\" \"\\q\"\n3.0 [0 lua] \"get\" \"cu";
        let expected =
            [r#"0 [::1]:7 set|a\" \\|\xff\n|"#, "line 4", "15 unix:/a b ping", "line 6", "line 7"];
        (1..text.len()).for_each(|piece| assert_eq!(read(text, piece), expected));
    }

    #[test]
    fn long_arguments_are_short_and_still_differ() {
        let line = |end| format!("1.0 [0 lua] \"get\" \"{}{end}\"", "k".repeat(100_000));
        let [one, same, other] =
            [(1, 7), (1, 4096), (2, 7)].map(|(end, piece)| read(line(end).as_bytes(), piece));
        assert!(one == same && one != other && one[0].len() < 500);
    }
}
