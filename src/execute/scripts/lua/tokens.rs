//! The words, strings and signs of Lua.

use memchr::memmem;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Token<'a> {
    Name(&'a str),
    /// A keyword or an operator.
    Sign(&'a str),
    Text(Vec<u8>),
    /// `None` unless it is written as a small whole number.
    Number(Option<u32>),
    #[default]
    End,
    Invalid,
}

const KEYWORDS: [&str; 21] = [
    "and", "break", "do", "else", "elseif", "end", "false", "for", "function", "if", "in", "local",
    "nil", "not", "or", "repeat", "return", "then", "true", "until", "while",
];

#[derive(Clone, Default)]
pub struct Tokens<'a> {
    code: &'a [u8],
    at: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(code: &'a [u8]) -> Self {
        Self { code, at: 0 }
    }

    /// The next token, and where it starts.
    pub fn read(&mut self) -> (usize, Token<'a>) {
        loop {
            let rest = &self.code[self.at..];
            self.at += match rest {
                [b' ' | b'\t'..=b'\r', ..] => 1,
                [b'-', b'-', comment @ ..] => match long_bracket(comment) {
                    Some((length, _)) => 2 + length,
                    None => rest.iter().take_while(|byte| !b"\r\n".contains(byte)).count(),
                },
                _ => {
                    let (start, (length, token)) = (self.at, token(rest));
                    self.at += length;
                    return (start, token);
                }
            };
        }
    }
}

fn token(code: &[u8]) -> (usize, Token<'_>) {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let run = |from: usize, test: &dyn Fn(&u8) -> bool| {
        from + code[from..].iter().take_while(|byte| test(byte)).count()
    };
    let start = |length| str::from_utf8(&code[..length]).unwrap_or_default();
    let sign = |length| (length, Token::Sign(start(length)));
    match code {
        [] => (0, Token::End),
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => {
            let digits = run(0, &|byte| byte.is_ascii_digit() || *byte == b'.');
            let has_sign = matches!(code[digits..], [b'e' | b'E', b'+' | b'-', ..]);
            let length = run(digits + 2 * usize::from(has_sign), &is_word);
            (length, Token::Number(start(length).parse().ok()))
        }
        [first, ..] if is_word(first) => match start(run(0, &is_word)) {
            word if KEYWORDS.contains(&word) => sign(word.len()),
            word => (word.len(), Token::Name(word)),
        },
        [b'\'' | b'"', ..] => quoted(code).unwrap_or((code.len(), Token::Invalid)),
        [b'.', b'.', b'.', ..] => sign(3),
        [b'.', b'.', ..] | [b'=' | b'~' | b'<' | b'>', b'=', ..] => sign(2),
        _ => {
            long_bracket(code).map_or(sign(1), |(length, text)| (length, Token::Text(text.into())))
        }
    }
}

fn quoted(code: &[u8]) -> Option<(usize, Token<'static>)> {
    let (mut at, mut text) = (1, Vec::new());
    loop {
        let (length, byte) = match code[at..] {
            [] | [b'\n' | b'\r', ..] => return None,
            [byte, ..] if byte == code[0] => return Some((at + 1, Token::Text(text))),
            [b'\\', b'0'..=b'9', ..] => {
                let digits = code[at + 1..].iter().take(3).take_while(|it| it.is_ascii_digit());
                let end = at + 1 + digits.count();
                (end - at, str::from_utf8(&code[at + 1..end]).ok()?.parse().ok()?)
            }
            [b'\\', b'\r', b'\n', ..] | [b'\\', b'\n', b'\r', ..] => (3, b'\n'),
            [b'\\', b'\r', ..] => (2, b'\n'),
            [b'\\', byte, ..] => {
                let control = b"abtnvfr".iter().zip(7..).find(|(letter, _)| **letter == byte);
                (2, control.map_or(byte, |(_, control)| control))
            }
            [byte, ..] => (1, byte),
        };
        text.push(byte);
        at += length;
    }
}

/// The length and the content of `[==[ ... ]==]`, with any number of equals signs.
fn long_bracket(code: &[u8]) -> Option<(usize, &[u8])> {
    let rest = code.strip_prefix(b"[")?;
    let level = rest.iter().take_while(|byte| **byte == b'=').count();
    let inside = rest[level..].strip_prefix(b"[")?;
    let closing = [b"]", &rest[..level], b"]"].concat();
    let Some(length) = memmem::find(inside, &closing) else { return Some((code.len(), b"")) };
    let text = &inside[..length];
    let text = text.strip_prefix(b"\r\n").or(text.strip_prefix(b"\n")).unwrap_or(text);
    Some((length + 2 * closing.len(), text))
}
