//! Splits an inline command into words, by the server's quoting rules.

/// Returns `None` for an unclosed quote, or a closing quote that no space follows.
pub fn split(mut line: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut words = Vec::new();
    loop {
        let blanks = line.iter().take_while(|byte| is_space(**byte)).count();
        line = &line[blanks..];
        if line.is_empty() {
            return Some(words);
        }
        let bare = line.iter().take_while(|byte| !b" \t\r\"'".contains(byte)).count();
        let mut word = line[..bare].to_vec();
        line = &line[bare..];
        if let [quote @ (b'"' | b'\''), rest @ ..] = line {
            line = unquote(*quote, rest, &mut word)?;
            if line.first().is_some_and(|byte| !is_space(*byte)) {
                return None;
            }
        }
        words.push(word);
    }
}

/// Appends the quoted text to `word`, and returns what follows the closing quote.
fn unquote<'a>(quote: u8, mut text: &'a [u8], word: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        let (byte, used) = match (quote, text) {
            (_, []) => return None,
            (_, [first, rest @ ..]) if *first == quote => return Some(rest),
            (b'\'', [b'\\', b'\'', ..]) => (b'\'', 2),
            (b'"', [b'\\', escaped, rest @ ..]) => match (escaped, hex_byte(rest)) {
                (b'x', Some(byte)) => (byte, 4),
                (b'n', _) => (b'\n', 2),
                (b'r', _) => (b'\r', 2),
                (b't', _) => (b'\t', 2),
                (b'b', _) => (0x08, 2),
                (b'a', _) => (0x07, 2),
                (other, _) => (*other, 2),
            },
            (_, [first, ..]) => (*first, 1),
        };
        word.push(byte);
        text = &text[used..];
    }
}

fn hex_byte(text: &[u8]) -> Option<u8> {
    let digit = |index: usize| char::from(*text.get(index)?).to_digit(16);
    Some((digit(0)? * 16 + digit(1)?) as u8)
}

/// C's `isspace`, which counts the vertical tab.
fn is_space(byte: u8) -> bool {
    byte.is_ascii_whitespace() || byte == 0x0b
}
