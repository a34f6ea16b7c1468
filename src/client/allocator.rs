//! Has glibc give memory back to the system, which it is slow to do by itself.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Freed memory that lies below a live allocation is kept unless this is asked for.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes the allocator's locks and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// While memory is short, each large buffer is a mapping of its own. That is slower, but the gaps
/// that such buffers leave in the heap can take as much again as they do.
pub fn set_frugal(is_frugal: bool) {
    static IS_FRUGAL: AtomicBool = AtomicBool::new(false);
    if IS_FRUGAL.load(Relaxed) == is_frugal || IS_FRUGAL.swap(is_frugal, Relaxed) == is_frugal {
        return;
    }
    #[cfg(target_env = "gnu")]
    {
        // The larger size is where glibc's own adjustment ends.
        let threshold = if is_frugal { 128 << 10 } else { 32 << 20 };
        // SAFETY: `mallopt` takes the allocator's lock, and these options take a size.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, threshold);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * threshold);
        }
    }
}
