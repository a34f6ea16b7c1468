//! What the tokens alone tell about code that is too large to parse.

use super::meaning::literal;
use super::sites::{Argument, Site};
use super::tokens::{Token, Tokens};

/// No more of a call's arguments are looked at.
const MOST_ARGUMENTS: usize = 8;

pub fn tokens(text: &[u8]) -> impl Iterator<Item = Token<'_>> {
    let mut tokens = Tokens::new(text);
    std::iter::from_fn(move || Some(tokens.read().1).filter(|token| *token != Token::End))
}

/// Each call that spells its command out, with the arguments that are spelled out after that.
/// Whether it is reached is not known.
pub fn sites(text: &[u8]) -> impl Iterator<Item = Site> {
    let mut tokens = tokens(text).peekable();
    std::iter::from_fn(move || {
        loop {
            tokens.find(|token| matches!(token, Token::Name("call" | "pcall")))?;
            let (mut arguments, mut sign) = (Vec::new(), "(");
            while arguments.len() < MOST_ARGUMENTS
                && tokens.next_if_eq(&Token::Sign(sign)).is_some()
            {
                sign = ",";
                let text = tokens.next_if(|token| matches!(token, Token::Text(_)));
                match (text, tokens.peek()) {
                    (Some(Token::Text(text)), Some(Token::Sign("," | ")"))) => {
                        arguments.push(Argument::One(literal(&text)))
                    }
                    _ => {
                        arguments.push(Argument::Unknown);
                        break;
                    }
                }
            }
            if let [Argument::One(_), ..] = arguments[..] {
                arguments.extend((arguments.len() == MOST_ARGUMENTS).then_some(Argument::Unknown));
                return Some(Site {
                    arguments,
                    id: 0,
                    is_direct: false,
                    is_protected: false,
                    follows_write: true,
                });
            }
        }
    })
}
