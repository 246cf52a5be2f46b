//! An allocator that counts the allocated bytes of each thread. The fuzzers use it too.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// The current and peak allocated bytes of this thread.
    static ALLOCATED_BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// Uses the default `realloc`, so the old and new buffers both count toward the peak.
struct CountingAllocator;

fn record_allocation(delta_bytes: isize) {
    let (current_bytes, peak) = ALLOCATED_BYTES.get();
    ALLOCATED_BYTES.set((
        current_bytes + delta_bytes,
        peak.max(current_bytes + delta_bytes),
    ));
}

// SAFETY: every call is forwarded unchanged to `System`.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout.size() as isize);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        record_allocation(-(layout.size() as isize));
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

pub fn measure_peak_bytes<T>(operation: impl FnOnce() -> T) -> (T, usize) {
    ALLOCATED_BYTES.set((0, 0));
    (operation(), get_peak_bytes())
}

/// Returns the peak allocated bytes since the enclosing [`measure_peak_bytes`] call began.
pub fn get_peak_bytes() -> usize {
    ALLOCATED_BYTES.get().1 as usize
}
