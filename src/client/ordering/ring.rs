//! A queue whose items are found by a number that only grows. A `VecDeque` takes twice the
//! instructions for that, several times in each request.

use std::ops::{Index, IndexMut, Range};

/// An item that has been removed is dropped only when another takes its room.
#[derive(Default)]
pub struct Ring<T> {
    /// None, or a power of two.
    items: Box<[T]>,
    first: u64,
    end: u64,
}

impl<T: Default> Ring<T> {
    #[inline]
    pub fn numbers(&self) -> Range<u64> {
        self.first..self.end
    }

    #[inline]
    pub fn len(&self) -> usize {
        (self.end - self.first) as usize
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first == self.end
    }

    #[inline]
    pub fn front(&self) -> Option<&T> {
        (!self.is_empty()).then(|| &self[self.first])
    }

    /// Adds an item, for the caller to overwrite, and returns it with its number.
    #[inline(always)]
    pub fn push(&mut self) -> (u64, &mut T) {
        if self.len() == self.items.len() {
            self.grow();
        }
        let number = self.end;
        self.end += 1;
        (number, &mut self[number])
    }

    /// Removes so many items from the front.
    #[inline]
    pub fn advance(&mut self, count: usize) {
        debug_assert!(count <= self.len());
        self.first += count as u64;
    }

    /// Frees its memory, if it is empty.
    pub fn shrink(&mut self) {
        if self.is_empty() {
            self.items = Box::default();
        }
    }

    #[cold]
    fn grow(&mut self) {
        let items = (0..(2 * self.items.len()).max(1)).map(|_| T::default()).collect();
        let mut old = std::mem::replace(self, Self { items, ..*self });
        for number in self.numbers() {
            self[number] = std::mem::take(&mut old[number]);
        }
    }
}

impl<T> Index<u64> for Ring<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, number: u64) -> &T {
        debug_assert!((self.first..self.end).contains(&number));
        &self.items[number as usize & self.items.len().wrapping_sub(1)]
    }
}

impl<T> IndexMut<u64> for Ring<T> {
    #[inline(always)]
    fn index_mut(&mut self, number: u64) -> &mut T {
        debug_assert!((self.first..self.end).contains(&number));
        &mut self.items[number as usize & self.items.len().wrapping_sub(1)]
    }
}
