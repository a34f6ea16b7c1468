//! YAML as a tree whose scalars are kept as written and whose nodes can be traced to a line.
//!
//! The parser offers neither directly. Asked for any value, it turns a password such as `0x1F` into
//! 31; so one pass learns the shape and a second asks for each scalar as text. It gives positions
//! only with errors; so a node's line is found by a pass that fails on purpose at that node.

use std::fmt;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::error::Mistake;

/// A node's position in document order.
pub(super) type NodeId = usize;

pub(super) struct Node {
    pub id: NodeId,
    pub value: Value,
}

pub(super) enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl From<Value> for Node {
    fn from(value: Value) -> Self {
        Self { id: 0, value }
    }
}

impl Node {
    pub fn mistake(&self, problem: impl Into<String>) -> Mistake {
        Mistake { node: self.id, problem: problem.into() }
    }

    /// The items of a list; any other value counts as a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn entries(&self) -> Result<&[(Node, Node)], Mistake> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => Err(self.mistake("expected `key: value` pairs, with a space after each colon")),
        }
    }
}

pub(super) fn parse(text: &str) -> Result<Node, yaml_serde::Error> {
    parse_until(text, None)
}

pub(super) fn line_of(text: &str, node: NodeId) -> Option<usize> {
    Some(parse_until(text, Some(node)).err()?.location()?.line())
}

fn parse_until(text: &str, fail_at: Option<NodeId>) -> Result<Node, yaml_serde::Error> {
    let mut root: Node = yaml_serde::from_str(text)?;
    let fill = Fill { node: &mut root, walk: &mut Walk { next_id: 0, fail_at } };
    fill.deserialize(yaml_serde::Deserializer::from_str(text))?;
    Ok(root)
}

/// The first pass, which leaves every text empty.
struct Shape;

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Shape).map(Node::from)
    }
}

macro_rules! visit_as_text {
    ($($method:ident($scalar:ty)),*) => {$(
        fn $method<E>(self, _: $scalar) -> Result<Value, E> {
            Ok(Value::Text(String::new()))
        }
    )*};
}

impl<'de> Visitor<'de> for Shape {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value without a tag; quote text that starts with `!`")
    }

    visit_as_text! {
        visit_str(&str), visit_bool(bool), visit_f64(f64),
        visit_i64(i64), visit_u64(u64), visit_i128(i128), visit_u128(u128)
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Value::Map)
    }
}

/// The second pass, which numbers the nodes and fills in their text.
struct Fill<'a> {
    node: &'a mut Node,
    walk: &'a mut Walk,
}

struct Walk {
    next_id: NodeId,
    fail_at: Option<NodeId>,
}

impl Fill<'_> {
    fn number<E: de::Error>(&mut self) -> Result<(), E> {
        if self.walk.fail_at == Some(self.walk.next_id) {
            return Err(E::custom("reached the node"));
        }
        self.node.id = self.walk.next_id;
        self.walk.next_id += 1;
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Fill<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        match self.node.value {
            Value::Text(_) => deserializer.deserialize_str(self),
            _ => deserializer.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for Fill<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Shape.expecting(f)
    }

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<(), E> {
        self.node.value = Value::Text(text.to_owned());
        self.number()
    }

    fn visit_unit<E: de::Error>(mut self) -> Result<(), E> {
        self.number()
    }

    fn visit_none<E: de::Error>(mut self) -> Result<(), E> {
        self.number()
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<(), A::Error> {
        self.number()?;
        if let Value::List(items) = &mut self.node.value {
            for node in items {
                list.next_element_seed(Fill { node, walk: self.walk })?;
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        self.number()?;
        if let Value::Map(entries) = &mut self.node.value {
            for (key, value) in entries {
                map.next_key_seed(Fill { node: key, walk: self.walk })?;
                map.next_value_seed(Fill { node: value, walk: self.walk })?;
            }
        }
        Ok(())
    }
}
