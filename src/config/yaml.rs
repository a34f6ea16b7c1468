//! YAML as a tree whose nodes know their line, and whose scalars are kept as written: a password
//! such as `0x1F` must not become 31.

use std::collections::HashMap;
use std::rc::Rc;

use granit_parser::{ErrorKind, Event, Options, Parser, ScalarStyle, ScanError, Span};

use super::error::Mistake;

#[derive(Clone)]
pub(super) struct Yaml {
    pub line: usize,
    pub value: Value,
}

/// Lists and maps are shared, so aliases of aliases cannot multiply the size of the tree.
#[derive(Clone)]
pub(super) enum Value {
    Null,
    Text(String),
    List(Rc<[Yaml]>),
    Map(Rc<[[Yaml; 2]]>),
}

impl From<Value> for Yaml {
    fn from(value: Value) -> Self {
        Self { line: 1, value }
    }
}

impl Yaml {
    pub fn mistake(&self, problem: impl Into<String>) -> Mistake {
        Mistake { line: self.line, problem: problem.into() }
    }

    /// The items of a list; any other value counts as a list of one.
    pub fn items(&self) -> &[Yaml] {
        match &self.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn entries(&self) -> Result<&[[Yaml; 2]], Mistake> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => Err(self.mistake("expected `key: value` pairs, with a space after each colon")),
        }
    }
}

pub(super) fn parse(text: &str) -> Result<Yaml, Mistake> {
    let invalid =
        |line, why: &str| Mistake { line, problem: format!("expected valid YAML: {why}") };
    let text = with_spaced_comments(text.to_owned());
    let mut anchors = HashMap::new();
    // The finished nodes, and for each open list or map its line, anchor and first node.
    let (mut nodes, mut open) = (Vec::<Yaml>::new(), Vec::new());
    for event in events(&text) {
        let (event, span) = event.map_err(|it| invalid(line_of(&it, &text), &it.info()))?;
        let (mut line, mut anchor) = (span.start.line(), event.anchor_id());
        if event.tag().is_some_and(|tag| tag.is_custom()) {
            return Err(invalid(line, "found a tag; quote text that starts with `!`"));
        }
        let value = match &event {
            Event::DocumentStart { .. } if !nodes.is_empty() => {
                return Err(invalid(line, "found more than one document"));
            }
            Event::Scalar { value, style, tag, .. } => {
                let is_bare = tag.is_none() && matches!(style, ScalarStyle::Plain { .. });
                let is_null = ["", "~", "null", "Null", "NULL"].contains(&&**value)
                    && (is_bare || tag.as_ref().is_some_and(|tag| tag.suffix() == "null"));
                // It would leave a password such as `&x7` unset.
                if is_null && anchor.is_some() && span.is_empty() {
                    return Err(invalid(line, "found an anchor; quote text that starts with `&`"));
                }
                if is_null { Value::Null } else { Value::Text(value.to_string()) }
            }
            Event::Alias { anchor_id, .. } => {
                let node = anchors.get(anchor_id).cloned();
                nodes.push(node.ok_or_else(|| invalid(line, "found an alias inside its anchor"))?);
                continue;
            }
            Event::SequenceStart { .. } | Event::MappingStart { .. } => {
                open.push((line, anchor, nodes.len()));
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let first;
                (line, anchor, first) = open.pop().expect("each end has a start");
                let inside = nodes.split_off(first);
                match event {
                    Event::SequenceEnd { .. } => Value::List(inside.into()),
                    _ => Value::Map(inside.as_chunks().0.into()),
                }
            }
            _ => continue,
        };
        let node = Yaml { line, value };
        anchors.extend(anchor.map(|anchor| (anchor, node.clone())));
        nodes.push(node);
    }
    Ok(nodes.pop().unwrap_or(Value::Null.into()))
}

fn events(text: &str) -> impl Iterator<Item = Result<(Event<'_>, Span), ScanError>> {
    // As in libyaml. Otherwise a password in a `|` block that ends the file gains a line break.
    let mut options = Options::default();
    options.block_scalar_eof_without_line_feed = true;
    options.bom_inside_document_as_content = true;
    Parser::new_from_str_with_options(text, options)
}

/// The parser blames a tab in the indentation on the value before it.
fn line_of(error: &ScanError, text: &str) -> usize {
    let line = error.marker().line();
    let is_tabbed = |line: &str| line.trim_start_matches(' ').starts_with('\t');
    match error.kind() {
        ErrorKind::TabInPlainScalar => {
            text.lines().skip(line).position(is_tabbed).map_or(line, |after| line + 1 + after)
        }
        _ => line,
    }
}

/// YAML forbids `"text"# comment`, but most programs accept it, so people write it.
fn with_spaced_comments(mut text: String) -> String {
    let next = |text: &str| {
        let error = events(text).find_map(Result::err)?;
        let at = error.marker().byte_offset()?;
        let is_unspaced = text[at..].starts_with('#') && !text[..at].ends_with(' ');
        (is_unspaced && matches!(error.kind(), ErrorKind::CommentNotSeparated)).then_some(at)
    };
    while let Some(at) = next(&text) {
        text.insert(at, ' ');
    }
    text
}
