//! Keeps the line of `return redis.call(...)` known to the prelude, for its error messages.
//!
//! Lua forgets a function that ends by calling another Lua function, as the prelude's `redis.call`
//! is. `return nil or redis.call(...)` has the same value and is no such tail call.

use memchr::memmem;

pub fn append_without(mut code: &[u8], out: &mut Vec<u8>) {
    while !code.is_empty() {
        let (token, rest) = code.split_at(token_length(code));
        out.extend_from_slice(token);
        if token == b"return" && starts_with_call(rest.trim_ascii_start()) {
            out.extend_from_slice(b" nil or");
        }
        code = rest;
    }
}

fn starts_with_call(code: &[u8]) -> bool {
    let rest = code.strip_prefix(b"redis.call").or_else(|| code.strip_prefix(b"server.call"));
    rest.is_some_and(|rest| rest.trim_ascii_start().starts_with(b"("))
}

/// The length of the word, string or comment that `code` starts with, or else 1.
fn token_length(code: &[u8]) -> usize {
    let is_word = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
    match code {
        [b'-', b'-', rest @ ..] => {
            let line = || rest.iter().take_while(|byte| !b"\r\n".contains(byte)).count();
            2 + long_bracket_length(rest).unwrap_or_else(line)
        }
        [b'[', ..] => long_bracket_length(code).unwrap_or(1),
        [quote @ (b'\'' | b'"'), ..] => {
            let mut end = 1;
            while code.get(end).is_some_and(|byte| byte != quote) {
                end += if code[end] == b'\\' { 2 } else { 1 };
            }
            code.len().min(end + 1)
        }
        _ => code.iter().take_while(is_word).count().max(1),
    }
}

/// Measures `[==[ ... ]==]`, with any number of equals signs.
fn long_bracket_length(code: &[u8]) -> Option<usize> {
    let rest = code.strip_prefix(b"[")?;
    let level = rest.iter().take_while(|byte| **byte == b'=').count();
    let inside = rest[level..].strip_prefix(b"[")?;
    let closing = [b"]", &rest[..level], b"]"].concat();
    Some(memmem::find(inside, &closing).map_or(code.len(), |length| length + 2 * closing.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(code: &str) -> String {
        let mut out = Vec::new();
        append_without(code.as_bytes(), &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn only_code_is_changed() {
        let before = ["", "x='\\''", "-- it's\n", "--[[']]", "x=[=[]]']=]", "x=t[1]\"\\\\\""];
        for code in before {
            let changed = rewritten(&format!("{code}return\nserver.call ('x')"));
            assert_eq!(changed, format!("{code}return nil or\nserver.call ('x')"));
        }
        for code in [
            "'return redis.call()'",
            "\"\\\"return redis.call()",
            "[==[ ]] return redis.call() ]==]",
            "-- return redis.call()",
            "noreturn redis.call()",
            "return redis.caller()",
            "'\\",
        ] {
            assert_eq!(rewritten(code), code);
        }
    }
}
