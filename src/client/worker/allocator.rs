//! Has glibc give memory back to the system, which it is slow to do by itself.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::execute::Budget;

/// Freed memory that lies below a live allocation is kept unless this is asked for.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes the allocator's locks and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Makes each buffer that is large for the budget a mapping of its own. That is slower, but the gaps
/// that such buffers leave in the heap can take as much again as they do.
pub fn adapt_to(budget: &Budget) {
    // With a large limit, glibc's own adjustment is left alone until memory is short.
    static THRESHOLD: AtomicUsize = AtomicUsize::new(32 << 20);
    let share = if budget.is_half_used() { 0 } else { budget.limit() / 16 };
    // These are the bounds of glibc's own adjustment.

    let threshold = share.clamp(128 << 10, 32 << 20);
    if THRESHOLD.load(Relaxed) == threshold || THRESHOLD.swap(threshold, Relaxed) == threshold {
        return;
    }
    #[cfg(target_env = "gnu")]
    {
        let threshold = threshold as libc::c_int;
        // SAFETY: `mallopt` takes the allocator's lock, and these options take a size.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, threshold);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * threshold);
        }
    }
}
