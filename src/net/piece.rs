//! A frame that is either copied or shared, by its size.

use std::ops::Deref;

use bytes::Bytes;

/// The size of the worker's read buffer. A frame at least this long is passed on by reference.
pub const LARGE: usize = 128 * 1024;

/// A frame on its way from one socket to another.
#[derive(Clone, Copy)]
pub enum Piece<'a> {
    /// Cheaper to copy than to share.
    Small(&'a [u8]),
    Large(&'a Bytes),
}

impl<'a> Piece<'a> {
    #[inline]
    pub fn of(bytes: &'a Bytes) -> Self {
        if bytes.len() < LARGE { Self::Small(bytes) } else { Self::Large(bytes) }
    }

    #[inline]
    pub fn into_slice(self) -> &'a [u8] {
        match self {
            Self::Small(bytes) => bytes,
            Self::Large(bytes) => bytes,
        }
    }

    pub fn to_bytes(self) -> Bytes {
        match self {
            Self::Small(bytes) => Bytes::copy_from_slice(bytes),
            Self::Large(bytes) => bytes.clone(),
        }
    }
}

impl Deref for Piece<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.into_slice()
    }
}

/// `extend_from_slice`, which the compiler does not inline here, at a cost to every request.
#[inline(always)]
pub fn append(buffer: &mut Vec<u8>, bytes: &[u8]) {
    buffer.reserve(bytes.len());
    let length = buffer.len();
    // SAFETY: there is room for the bytes, which cannot overlap a buffer that is borrowed mutably.
    unsafe {
        buffer.as_mut_ptr().add(length).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        buffer.set_len(length + bytes.len());
    }
}
