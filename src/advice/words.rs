//! The parts of a key's name: words, the separators between them, and ids.

/// No prefix is longer.
const LONGEST_FIXED: usize = 128;

pub fn is_separator(byte: u8) -> bool {
    byte.is_ascii() && !byte.is_ascii_alphanumeric()
}

/// Whether it ends a segment. The other separators also occur within names and ids.
pub fn is_major(byte: u8) -> bool {
    is_separator(byte) && !b"-_.$".contains(&byte)
}

/// Whether settings can hold it as a part of a prefix or a pattern.
pub fn is_writable(byte: u8) -> bool {
    !byte.is_ascii_control() && byte != b'*'
}

/// The places in `key` that follow a separator, and 0.
pub fn boundaries(key: &[u8]) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..=key.len()).filter(|at| *at == 0 || is_separator(key[at - 1]))
}

pub fn first_word(text: &[u8]) -> &[u8] {
    text.split(|byte| is_separator(*byte)).next().unwrap_or_default()
}

/// The place after the last major separator.
pub fn last_segment_start(key: &[u8]) -> usize {
    key.iter().rposition(|byte| is_major(*byte)).map_or(0, |at| at + 1)
}

/// The length of what precedes the first id, or the first byte that settings cannot hold.
pub fn fixed_length(key: &[u8]) -> usize {
    let start = &key[..key.len().min(LONGEST_FIXED)];
    let text = start.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let is_odd = |letter: char| {
        letter.is_control() || "*\u{2028}\u{2029}\u{feff}\u{fffe}\u{ffff}".contains(letter)
    };
    let plain = &key[..text.find(is_odd).unwrap_or(text.len())];
    let Some(id) =
        boundaries(plain).find(|at| is_id(first_word(&plain[*at..])) && !is_label(plain, *at))
    else {
        return plain.len();
    };
    let segment = last_segment_start(&plain[..id]);
    let is_plain_word = |word: &[u8]| word.len() >= 3 && word.iter().all(u8::is_ascii_lowercase);
    let word = first_word(&plain[id..]);
    let letters = word.iter().take_while(|byte| !byte.is_ascii_digit()).count();
    let is_numbered = word[letters..].iter().all(u8::is_ascii_digit) && letters < word.len();
    let mut before = plain[segment..id].split(|byte| is_separator(*byte));
    if segment > 0 && !before.all(|word| word.is_empty() || is_plain_word(word)) {
        // A random id can have separators in it.
        segment
    } else if id == 0 && is_numbered && !word[..letters].iter().all(u8::is_ascii_hexdigit) {
        letters
    } else {
        id
    }
}

/// Whether the word at this place only looks like an id, as in `:1:`, `eu-west-1:` and `b2bshop:`.
fn is_label(key: &[u8], at: usize) -> bool {
    let word = first_word(&key[at..]);
    let digits = word.iter().filter(|byte| byte.is_ascii_digit()).count();
    let is_in_namespace = key.get(at + word.len()).is_some_and(|byte| is_major(*byte));
    let is_small_number = digits == word.len() && digits <= 2;
    let is_name =
        digits == 1 && word.iter().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit());
    is_in_namespace
        && match at {
            0 => is_name && word[0].is_ascii_lowercase(),
            1 => is_small_number && is_major(key[0]) && key[0] != b'{',
            _ => is_small_number && key[at - 1] == b'-',
        }
}

/// Tells `17`, `9f3ac01d` and `VqXaPzLmRtKe` from `mail`, `v2` and `oauth2`.
fn is_id(word: &[u8]) -> bool {
    let digits = word.iter().filter(|byte| byte.is_ascii_digit()).count();
    let pairs = || word.windows(2);
    let has_inner_digit = pairs().any(|it| it[0].is_ascii_digit() && !it[1].is_ascii_digit());
    let humps = pairs().filter(|it| it[0].is_ascii_lowercase() && it[1].is_ascii_uppercase());
    digits >= 3
        || word.first().is_some_and(u8::is_ascii_digit)
        || has_inner_digit && word.len() >= 5
        || word.len() >= 8 && word.iter().all(u8::is_ascii_hexdigit)
        || word.len() >= 12 && humps.count() * 6 >= word.len()
}

pub fn common_length(one: &[u8], other: &[u8]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixed_part_ends_at_an_id() {
        for (key, fixed) in [
            ("bull:mail:17:lock", "bull:mail:"),
            ("api@1700000001", "api@"),
            ("user1234:cart", "user"),
            ("app:v2:oauth2", "app:v2:oauth2"),
            ("task-meta-deadbeef-1", "task-meta-"),
            ("app:session_9f3ac", "app:session_"),
            ("job:Qx-9f3ac", "job:"),
            ("job:VqXaPzLmRtKe", "job:"),
            ("商品:1001", "商品:"),
            ("celery\x06\x163", "celery"),
            ("weight_*", "weight_"),
            ("17:cart", ""),
            (":1:lock:17", ":1:lock:"),
            ("b2bshop:eu-west-1:17", "b2bshop:eu-west-1:"),
        ] {
            assert_eq!(&key[..fixed_length(key.as_bytes())], fixed);
        }
    }
}
