//! Glob patterns as KEYS, SCAN and PSUBSCRIBE read them.

/// A server gives up on a pattern with more runs of `*` than this before its last element.
const MAX_STAR_RUNS: usize = 1000;

/// Whether `text` matches `pattern`, with a server's oddities: an unclosed `[` ends with the
/// pattern, a range may be reversed, and empty text matches only the empty pattern.
pub fn glob_matches(mut pattern: &[u8], mut text: &[u8]) -> bool {
    if text.is_empty() {
        return pattern.is_empty();
    }
    // Every other element takes exactly one byte, so only the latest star ever needs to take more.
    let mut latest_star = None;
    let mut star_runs = 0;
    while let Some((&byte, later_text)) = text.split_first() {
        if pattern.first() == Some(&b'*') {
            pattern = skip_stars(pattern);
            star_runs += 1;
            if pattern.is_empty() || star_runs > MAX_STAR_RUNS {
                return pattern.is_empty();
            }
            latest_star = Some((pattern, later_text));
        }
        if let Some(later_pattern) = match_element(pattern, byte) {
            (pattern, text) = (later_pattern, later_text);
        } else if let Some((after_star, retry @ [_, later_retry @ ..])) = latest_star {
            (pattern, text) = (after_star, retry);
            latest_star = Some((after_star, later_retry));
        } else {
            return false;
        }
    }
    skip_stars(pattern).is_empty()
}

/// Whether KEYS and SCAN list `key` for `pattern`. To them a lone `*` covers the empty key too.
pub fn key_matches(pattern: &[u8], key: &[u8]) -> bool {
    pattern == b"*" || glob_matches(pattern, key)
}

/// Bytes that every match of `pattern` starts with.
pub fn literal_prefix(pattern: &[u8]) -> &[u8] {
    pattern.split(|byte| b"*?[\\".contains(byte)).next().unwrap_or_default()
}

fn skip_stars(mut pattern: &[u8]) -> &[u8] {
    while let [b'*', rest @ ..] = pattern {
        pattern = rest;
    }
    pattern
}

/// What follows the first element of `pattern`, if that element accepts `byte`.
fn match_element(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (accepted, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (listed, rest) = class_lists(class, byte);
            (!listed, rest)
        }
        [b'[', class @ ..] => class_lists(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    };
    accepted.then_some(rest)
}

/// Whether the class that starts `pattern` lists `byte`, and what follows the class.
fn class_lists(mut pattern: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut listed = false;
    loop {
        let (first, last, rest) = match pattern {
            [] => return (listed, pattern),
            [b']', rest @ ..] => return (listed, rest),
            [b'\\', only, rest @ ..] => (only, only, rest),
            [first, b'-', last, rest @ ..] => (first, last, rest),
            [only, rest @ ..] => (only, only, rest),
        };
        // Servers on x86 order the ends of a range as signed bytes.
        let [first, last, byte] = [*first, *last, byte].map(u8::cast_signed);
        listed |= (first.min(last)..=first.max(last)).contains(&byte);
        pattern = rest;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn patterns_match_as_on_a_server() {
        for (pattern, text, expected) in [
            ("", "", true),
            ("*", "", false),
            ("", "a", false),
            ("a**", "a", true),
            ("a*?", "a", false),
            ("*ab", "aaab", true),
            ("*a*b", "xaxbx", false),
            ("h?llo", "hello", true),
            ("H*", "hello", false),
            ("[abc]", "b", true),
            ("[^abc]", "b", false),
            ("[!a]", "b", false),
            ("[c-a]", "b", true),
            ("[]", "]", false),
            ("[^]", "x", true),
            ("[", "[", false),
            ("[ab", "b", true),
            ("[a-]", "^", true),
            ("[a-]", "-", false),
            ("[*]x", "*x", true),
            (r"[\]]", "]", true),
            (r"[\a-c]", "b", false),
            (r"[\a-c]", "-", true),
            (r"\*", "*", true),
            (r"\*", "a", false),
            (r"a\", r"a\", true),
        ] {
            let matched = glob_matches(pattern.as_bytes(), text.as_bytes());
            assert_eq!(matched, expected, "{pattern:?} on {text:?}");
        }
        assert!(glob_matches(b"[a-\xff]", b"0"));
        assert!(!glob_matches(b"[a-\xff]", b"z"));
    }

    #[test]
    fn only_a_lone_star_lists_the_empty_key() {
        assert!(key_matches(b"*", b""));
        assert!(!key_matches(b"**", b""));
    }

    #[test]
    fn many_stars_cost_little_and_too_many_match_nothing() {
        let text = [b'a'; 2000];
        assert!(!glob_matches(&[b"a*".repeat(500), b"b".to_vec()].concat(), &text));
        assert!(glob_matches(&b"*a".repeat(1000), &text));
        assert!(!glob_matches(&b"*a".repeat(1001), &text));
    }

    fn matches_by_trying_every_split(pattern: &[u8], text: &[u8]) -> bool {
        match (pattern, text) {
            ([b'*', rest @ ..], _) => {
                (0..=text.len()).any(|taken| matches_by_trying_every_split(rest, &text[taken..]))
            }
            (_, []) => pattern.is_empty(),
            (_, [byte, later @ ..]) => match_element(pattern, *byte)
                .is_some_and(|rest| matches_by_trying_every_split(rest, later)),
        }
    }

    proptest! {
        #![proptest_config(crate::keyspace::seeded(1000))]

        #[test]
        fn backtracking_misses_no_match(pattern in r"(a|b|\*|\*|\?|\[|\]|\^){0,7}", text in "[ab]{1,7}") {
            let (pattern, text) = (pattern.as_bytes(), text.as_bytes());
            prop_assert_eq!(glob_matches(pattern, text), matches_by_trying_every_split(pattern, text));
        }

    }
}
