//! Both parsers must find the same frames however their input is cut.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() }
}

type Requests = (Vec<Vec<Vec<u8>>>, Option<ProtocolError>);

/// Parses `input` as it would arrive in reads that end at each of `cuts`.
fn requests_in(input: &[u8], cuts: impl IntoIterator<Item = usize>, limits: &Limits) -> Requests {
    let (mut parser, mut found, mut start) = (RequestParser::default(), Vec::new(), 0);
    for end in cuts.into_iter().chain([input.len()]) {
        loop {
            let bytes = &input[start..end];
            let words = |request: Request<'_>| request.args().map(<[u8]>::to_vec).collect();
            start += match parser.parse(bytes, limits) {
                Ok(Parsed::Request(length)) => {
                    found.push(words(parser.request(&bytes[..length])));
                    length
                }
                Ok(Parsed::Inline(length, request)) => {
                    found.push(words(request.view()));
                    length
                }
                Ok(Parsed::Blank(length)) => length,
                Ok(Parsed::Partial(needed)) => {
                    assert!(needed > bytes.len());
                    break;
                }
                Err(error) => return (found, Some(error)),
            };
        }
    }
    (found, None)
}

fn reply_lengths(input: &[u8], cuts: impl IntoIterator<Item = usize>) -> (Vec<usize>, bool) {
    let (mut scanner, mut found, mut start) = (ReplyScanner::default(), Vec::new(), 0);
    for end in cuts.into_iter().chain([input.len()]) {
        loop {
            match scanner.scan(&input[start..end]) {
                Ok(Scanned::Reply(length)) => {
                    found.push(length);
                    start += length;
                }
                Ok(Scanned::Partial(_)) => break,
                Err(_) => return (found, false),
            }
        }
    }
    (found, true)
}

fn binary() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(prop::sample::select(&b"\r\n$*a0\0\xff"[..]), 0..120)
}

fn any_reply() -> impl Strategy<Value = Vec<u8>> {
    let fixed = ["+OK\r\n", "-ERR x\r\n", ":-4\r\n", "$-1\r\n", "*-1\r\n", "_\r\n", ",1.5\r\n"];
    let leaf = prop_oneof![
        prop::sample::select(fixed.to_vec()).prop_map(Vec::from),
        binary().prop_map(|value| Reply::bulk(value).raw().to_vec()),
    ];
    leaf.prop_recursive(3, 24, 4, |inner| {
        let marker = prop::sample::select(&b"*~>%|"[..]);
        (marker, prop::collection::vec(inner, 0..4)).prop_map(|(marker, elements)| {
            let mut out = Vec::new();
            out.put_header(marker, elements.len());
            let copies = if b"%|".contains(&marker) { 2 } else { 1 };
            out.extend(elements.concat().repeat(copies));
            out.extend(if marker == b'|' { &b"#t\r\n"[..] } else { b"" });
            out
        })
    })
}

/// Protocol fragments in any order: mostly malformed, but close enough to reach every branch.
fn token_soup() -> impl Strategy<Value = Vec<u8>> {
    let tokens = "* $ % | + : \r\n \r\n \r \n 0 1 2 -1 00 123456 99999999999999999999 a \" ' \\ \t \
                  *1\r\n *2\r\n $1\r\n $0\r\n $1\r\na\r\n";
    let tokens: Vec<_> = tokens.split(' ').collect();
    prop::collection::vec(prop::sample::select(tokens), 0..24)
        .prop_map(|tokens| tokens.concat().into_bytes())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn requests_survive_a_cut_at_every_byte(
        requests in prop::collection::vec(prop::collection::vec(binary(), 1..4), 1..4),
    ) {
        let mut input = Vec::new();
        requests.iter().for_each(|request| input.put_strings(request));
        let expected = (requests, None);
        prop_assert_eq!(&requests_in(&input, 0..input.len(), &Limits::NONE), &expected);
        for cut in 0..input.len() {
            prop_assert_eq!(&requests_in(&input, [cut], &Limits::NONE), &expected);
        }
    }

    #[test]
    fn replies_survive_a_cut_at_every_byte(replies in prop::collection::vec(any_reply(), 1..4)) {
        let input = replies.concat();
        let expected = (replies.iter().map(Vec::len).collect(), true);
        prop_assert_eq!(&reply_lengths(&input, 0..input.len()), &expected);
        for cut in 0..input.len() {
            prop_assert_eq!(&reply_lengths(&input, [cut]), &expected);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: seeded().cases * 40, ..seeded() })]

    #[test]
    fn a_short_request_is_what_the_parser_finds(
        words in prop::collection::vec(binary(), 1..12),
        damage: Option<(prop::sample::Index, u8)>,
        limits in prop::sample::select(vec![
            Limits::NONE,
            Limits::UNAUTHENTICATED,
            Limits { argument_bytes: 100, ..Limits::NONE },
            Limits { request_bytes: 300, ..Limits::NONE },
        ]),
    ) {
        let mut input = Vec::new();
        input.put_strings(&words);
        if let Some((place, byte)) = damage {
            *place.get_mut(&mut input) = byte;
        }
        let (mut parser, mut short) = (RequestParser::default(), ShortRequests::new(&limits, 9999));
        match short.find(&input) {
            Some(request) => {
                let length = request.raw().len();
                prop_assert_eq!(parser.parse(&input, &limits), Ok(Parsed::Request(length)));
                prop_assert_eq!(request.to_buf(), parser.request(&input[..length]).to_buf());
            }
            None => prop_assert!(damage.is_some() || input.len() > 100 || words.len() > 10),
        }
    }

    #[test]
    fn whole_and_split_input_agree_on_anything(input in token_soup(), cut: prop::sample::Index) {
        let cut = cut.index(input.len() + 1);
        let requests = requests_in(&input, [], &Limits::NONE);
        prop_assert_eq!(&requests_in(&input, 0..input.len(), &Limits::NONE), &requests);
        prop_assert_eq!(&requests_in(&input, [cut], &Limits::NONE), &requests);
        let replies = reply_lengths(&input, []);
        prop_assert_eq!(&reply_lengths(&input, 0..input.len()), &replies);
        prop_assert_eq!(&reply_lengths(&input, [cut]), &replies);
    }
}

#[test]
fn bad_headers_are_refused_before_their_bodies_arrive() {
    let small = Limits { request_bytes: 100, ..Limits::NONE };
    let endless = [b"*1\r\n$".as_slice(), &[b'1'; 70_000]].concat();
    let cases: [(&[u8], _, _); 9] = [
        (b"*x\r\n", Limits::NONE, ProtocolError::InvalidCount),
        (b"*2147483648\r\n", Limits::NONE, ProtocolError::InvalidCount),
        (b"*1\r\n$536870913\r\n", Limits::NONE, ProtocolError::InvalidLength),
        (b"*1\r\n$01\r\n", Limits::NONE, ProtocolError::InvalidLength),
        (b"*1\r\n:1\r\n", Limits::NONE, ProtocolError::ExpectedBulk(b':')),
        (&endless, Limits::NONE, ProtocolError::LengthLineTooBig),
        (b"*1\r\n$100\r\n", small, ProtocolError::RequestTooBig),
        (b"*11\r\n", Limits::UNAUTHENTICATED, ProtocolError::UnauthenticatedCount),
        (b"*1\r\n$16385\r\n", Limits::UNAUTHENTICATED, ProtocolError::UnauthenticatedLength),
    ];
    for (input, limits, expected) in cases {
        assert_eq!(requests_in(input, [], &limits).1, Some(expected));
    }
}

#[test]
fn inline_quotes_follow_the_server() {
    let (found, error) =
        requests_in(b" set a\"\\x41\\n b\" 'it\\'s' \"\"\r\n\r\n\"a\"b\n", [], &Limits::NONE);
    assert_eq!(found, [[&b"set"[..], b"aA\n b", b"it's", b""]]);
    assert_eq!(error, Some(ProtocolError::UnbalancedQuotes));
}

#[test]
fn client_text_cannot_end_an_error_early() {
    assert_eq!(Reply::error("ERR a\r\n+OK").raw(), "-ERR a  +OK\r\n");
}
