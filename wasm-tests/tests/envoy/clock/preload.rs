//! An `LD_PRELOAD` library that shifts `CLOCK_REALTIME` in one process, by the seconds in the file
//! `CLOCK_OFFSET_PATH`.
//!
//! The clock tests compile this file by itself, with that variable set. It is also a module of the
//! tests, so that the linters see it, and there it exports nothing.

#![cfg_attr(test, expect(dead_code))]

use std::ffi::{c_char, c_int, c_void};
use std::fs::File;
use std::io::Read;
use std::sync::LazyLock;

const CLOCK_REALTIME: c_int = 0;
const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;

#[repr(C)]
struct Timespec {
    seconds: i64,
    nanoseconds: i64,
}

type ClockGettime = unsafe extern "C" fn(c_int, *mut Timespec) -> c_int;

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, symbol: *const c_char) -> ClockGettime;
}

// SAFETY: libc defines the symbol, with this signature.
static LIBC_CLOCK_GETTIME: LazyLock<ClockGettime> =
    LazyLock::new(|| unsafe { dlsym(RTLD_NEXT, c"clock_gettime".as_ptr()) });

/// Allocates nothing, since the allocator may be the caller.
fn read_offset_seconds() -> Option<i64> {
    let mut bytes = [0; 8];
    File::open(option_env!("CLOCK_OFFSET_PATH")?)
        .ok()?
        .read_exact(&mut bytes)
        .ok()?;
    Some(i64::from_le_bytes(bytes))
}

#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C" fn clock_gettime(clock: c_int, time: *mut Timespec) -> c_int {
    // SAFETY: the caller's arguments are passed on unchanged.
    let result = unsafe { LIBC_CLOCK_GETTIME(clock, time) };
    if result == 0 && clock == CLOCK_REALTIME {
        // SAFETY: libc has just written to `time`.
        unsafe { (*time).seconds += read_offset_seconds().unwrap_or(0) };
    }
    result
}
