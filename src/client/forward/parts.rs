//! Encodes the parts of a fan-out, one after the other in the same buffer.

use bytes::Bytes;

use crate::execute::fan_out::{Part, Split};
use crate::net::append;
use crate::resp::Request;

/// Most parts have one key, and begin alike. That beginning is left in the buffer for the next.
pub struct PartEncoder<'a> {
    whole: Request<'a>,
    name: &'a [u8],
    /// How many arguments each key has, itself included, if the request has no others.
    stride: Option<usize>,
    buffer: Vec<u8>,
    /// The length of that beginning, while the buffer has it.
    head: Option<usize>,
}

impl<'a> PartEncoder<'a> {
    #[inline]
    pub fn new(whole: Request<'a>, split: &Split, buffer: Vec<u8>) -> Self {
        let (mut keys, count) = (split.key_indexes(), split.key_indexes().count());
        let stride = match (keys.next(), keys.next()) {
            (Some(1), Some(second)) => Some(second - 1),
            _ => None,
        };
        let stride = stride.filter(|stride| 1 + count * stride == whole.arg_count());
        Self { whole, name: whole.encoded_name(), stride, buffer, head: None }
    }

    #[inline(always)]
    pub fn encode(&mut self, part: Part<'_>) -> &[u8] {
        let mut keys = part.key_indexes();
        let key = keys.next().filter(|_| keys.len() == 0).zip(self.stride);
        let own = key.map(|(key, stride)| self.whole.encoded_args(key..key + stride));
        if let Some((head, own)) = self.head.zip(own) {
            self.buffer.truncate(head);
            append(&mut self.buffer, own);
        } else {
            self.encode_anew(part);
            self.head = own.map(|own| self.buffer.len() - own.len());
        }
        &self.buffer
    }

    #[inline(never)]
    fn encode_anew(&mut self, part: Part<'_>) {
        self.buffer.clear();
        part.encode(self.name, self.whole, &mut self.buffer);
    }

    pub fn last(&self) -> &[u8] {
        &self.buffer
    }

    pub fn take_last(&mut self) -> Bytes {
        self.head = None;
        std::mem::take(&mut self.buffer).into()
    }

    pub fn into_buffer(self) -> Vec<u8> {
        self.buffer
    }
}
