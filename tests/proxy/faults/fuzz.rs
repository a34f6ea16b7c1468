//! Valid streams are mutated at random, and each parser must make the same of one whether it
//! arrives whole or in pieces. `SLOTMUX_FUZZ_CASES` makes the run longer.

use fastrand::Rng;
use slotmux::resp::{Limits, Parsed, ProtocolError, ReplyScanner, RequestParser, Scanned};

use crate::support::*;

/// What a parser found, and what ended the stream if it was not the lack of bytes.
type Reading<T, E> = (Vec<T>, Option<E>);

const SPLINTERS: [&str; 16] = [
    "\r\n",
    "\r",
    "\n",
    "*",
    "$",
    "-1",
    "0",
    "9",
    "99999",
    "100000",
    "4294967296",
    "\"",
    "'",
    "\\",
    "%1\r\n",
    "|1\r\n",
];

fn cases() -> u64 {
    std::env::var("SLOTMUX_FUZZ_CASES").map_or(20_000, |cases| cases.parse().unwrap())
}

fn blob(rng: &mut Rng) -> Vec<u8> {
    let longest = if rng.u8(..20) == 0 { 1200 } else { 12 };
    (0..rng.usize(..longest)).map(|_| *rng.choice(b"ab01*$\r\n \0\xff").unwrap()).collect()
}

fn request(rng: &mut Rng) -> Vec<u8> {
    let inline = ["PING\r\n", "set a \"b\\x41 c\"\n", " get 'it\\'s'\r\n", "\r\n", "*0\r\n"];
    match rng.u8(..4) {
        0 => rng.choice(inline).unwrap().into(),
        _ => Command::from((0..rng.usize(1..13)).map(|_| blob(rng)).collect::<Vec<_>>()).encode(),
    }
}

fn reply(rng: &mut Rng, depth: u8) -> Vec<u8> {
    let lines = ["+OK", "+OKAY", "-ERR x", ":-12", "$-1", "*-1", "_", ",1.5", "#t", "(123"];
    match rng.u8(..if depth == 0 { 2 } else { 3 }) {
        0 => format!("{}\r\n", rng.choice(lines).unwrap()).into(),
        1 => {
            let body = blob(rng);
            [format!("${}\r\n", body.len()).as_bytes(), &body, b"\r\n"].concat()
        }
        _ => {
            let (marker, count) =
                (rng.choice("*~>%|".chars().collect::<Vec<_>>()).unwrap(), rng.usize(..4));
            let frames = if "%|".contains(marker) { 2 * count } else { count };
            let frames =
                (0..frames + usize::from(marker == '|')).flat_map(|_| reply(rng, depth - 1));
            format!("{marker}{count}\r\n").bytes().chain(frames).collect()
        }
    }
}

fn mutate(input: &mut Vec<u8>, rng: &mut Rng) {
    let start = rng.usize(..=input.len());
    let end = (start + rng.usize(..4)).min(input.len());
    let replacement = match rng.u16(..1000) {
        // Around the longest line that a server accepts.
        0 => vec![b'1'; rng.usize(65_525..65_545)],
        1..250 => Vec::new(),
        250..500 => vec![rng.u8(..)],
        500..600 => input[rng.usize(..=start)..end].to_vec(),
        _ => rng.choice(SPLINTERS).unwrap().into(),
    };
    input.splice(start..end, replacement);
}

/// Ways to cut an input: at every byte, and at a few random ones.
fn cuttings(length: usize, rng: &mut Rng) -> [Vec<usize>; 2] {
    let mut few: Vec<_> = (0..rng.usize(1..5)).map(|_| rng.usize(..=length)).collect();
    few.sort_unstable();
    [(0..length).collect(), few]
}

fn requests(input: &[u8], cuts: &[usize], limits: &Limits) -> Reading<Vec<u8>, ProtocolError> {
    let (mut parser, mut found, mut start, mut promised) =
        (RequestParser::default(), Vec::new(), 0, 0);
    for &end in cuts.iter().chain([&input.len()]) {
        loop {
            let bytes = &input[start..end];
            let (length, arguments): (_, Vec<_>) = match parser.parse(bytes, limits) {
                Ok(Parsed::Request(length)) => {
                    (length, parser.request(&bytes[..length]).args().map(Vec::from).collect())
                }
                Ok(Parsed::Inline(length, it)) => {
                    (length, it.view().args().map(Vec::from).collect())
                }
                Ok(Parsed::Blank(length)) => (length, Vec::new()),
                Ok(Parsed::Partial(needed)) => {
                    promised = needed;
                    break;
                }
                Err(error) => return (found, Some(error)),
            };
            assert!(
                length >= std::mem::take(&mut promised),
                "a request was shorter than announced"
            );
            let is_framed = bytes[0] == b'*' && !arguments.is_empty();
            let canonical = Command::from(arguments).encode();
            // These bytes go on a shared connection, so a node must have no other way to read them.
            assert!(!is_framed || canonical == bytes[..length], "{:?}", Escaped(&bytes[..length]));
            found.push(canonical);
            start += length;
        }
    }
    (found, None)
}

fn reply_lengths(input: &[u8], cuts: &[usize]) -> Reading<usize, ()> {
    let (mut scanner, mut found, mut start, mut promised) =
        (ReplyScanner::default(), Vec::new(), 0, 0);
    for &end in cuts.iter().chain([&input.len()]) {
        loop {
            match scanner.scan(&input[start..end]) {
                Ok(Scanned::Reply(length)) => {
                    assert!(
                        length >= std::mem::take(&mut promised),
                        "a reply was shorter than announced"
                    );
                    found.push(length);
                    start += length;
                }
                Ok(Scanned::Partial(needed)) => {
                    promised = needed;
                    break;
                }
                Err(_) => return (found, Some(())),
            }
        }
    }
    (found, None)
}

/// The lengths of the replies that the tests' own parser finds before it meets a problem.
fn reference_lengths(input: &[u8]) -> Vec<usize> {
    let mut rest = input;
    let next = || {
        let before = rest.len();
        Value::read(&mut rest).ok().map(|_| before - rest.len())
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn mutated_requests_parse_the_same_whole_and_split() {
    let tight = Limits { argument_bytes: 100, request_bytes: 150, ..Limits::NONE };
    let mut errors = std::collections::HashSet::new();
    for seed in 0..cases() {
        let rng = &mut Rng::with_seed(seed);
        let limits =
            rng.choice([Limits::NONE, Limits::NONE, Limits::UNAUTHENTICATED, tight]).unwrap();
        let mut input = (0..rng.u8(1..4)).flat_map(|_| request(rng)).collect();
        (0..rng.u8(..4)).for_each(|_| mutate(&mut input, rng));
        let whole = requests(&input, &[], &limits);
        for cuts in cuttings(input.len(), rng) {
            assert_eq!(
                requests(&input, &cuts, &limits),
                whole,
                "seed {seed}: {:?}",
                Escaped(&input)
            );
        }
        errors.extend(whole.1.as_ref().map(std::mem::discriminant));
    }
    assert!(errors.len() >= 8, "the mutations reach only {} kinds of error", errors.len());
}

#[test]
fn mutated_replies_scan_the_same_whole_and_split() {
    for seed in 0..cases() {
        let rng = &mut Rng::with_seed(seed);
        let mut input: Vec<_> = (0..rng.u8(1..4)).flat_map(|_| reply(rng, 3)).collect();
        assert_eq!(reply_lengths(&input, &[]), (reference_lengths(&input), None), "seed {seed}");
        (0..rng.u8(1..4)).for_each(|_| mutate(&mut input, rng));
        let whole = reply_lengths(&input, &[]);
        for cuts in cuttings(input.len(), rng) {
            assert_eq!(reply_lengths(&input, &cuts), whole, "seed {seed}: {:?}", Escaped(&input));
        }
    }
}
