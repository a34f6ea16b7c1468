//! Key names as text for people.

/// The start of a key, escaped, for a log line.
pub fn quoted(key: &[u8]) -> String {
    const SHOWN_BYTES: usize = 100;
    format!("\"{}\"", key[..key.len().min(SHOWN_BYTES)].escape_ascii())
}

/// A key as the application wrote it. What is not visible UTF-8 becomes `\xNN`. A long name loses
/// its middle, as names of one kind differ at their ends.
pub fn readable(key: &[u8]) -> String {
    const END_BYTES: usize = 64;
    if key.len() <= 3 * END_BYTES {
        return visible(key);
    }
    let continues_a_character = |at: &usize| key[*at] & 0xc0 == 0x80;
    let cut = |at: usize| (at..at + 4).find(|at| !continues_a_character(at)).unwrap_or(at);
    let (from, to) = (cut(END_BYTES), cut(key.len() - END_BYTES));
    format!("{}…[{} bytes cut]…{}", visible(&key[..from]), to - from, visible(&key[to..]))
}

fn visible(bytes: &[u8]) -> String {
    let escaped = |bytes: &[u8]| String::from_iter(bytes.iter().map(|it| format!("\\x{it:02x}")));
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            // These take no room, or change the direction of the text around them.
            let is_hidden = matches!(letter, '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
                | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}');
            if is_hidden || letter.is_control() {
                text += &escaped(letter.to_string().as_bytes());
            } else {
                text.push(letter);
            }
        }
        text += &escaped(chunk.invalid());
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_be_seen_is_escaped() {
        for name in ["商品:1001", "user:José", r"App\Models\User", "\"a b\""] {
            assert_eq!(readable(name.as_bytes()), name);
        }
        assert_eq!(readable(b"a\r\n\xff\xe2\x80\xaeb"), r"a\x0d\x0a\xff\xe2\x80\xaeb");
    }

    #[test]
    fn a_long_name_is_cut_between_characters_and_keeps_its_end() {
        let shown = readable(("商".repeat(100) + ":7").as_bytes());
        assert_eq!(shown, format!("{}…[174 bytes cut]…{}:7", "商".repeat(22), "商".repeat(20)));
        assert!(readable(&[0x80; 1000]).contains("[872 bytes cut]"));
    }
}
