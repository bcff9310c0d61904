//! The process entry point of the `hutch` command.

/// Defines C's `main` in place of Rust's, whose stack overflow handler parses `/proc/self/maps`
/// at every start. `$main` does the rest of what Rust's would.
#[macro_export]
macro_rules! entry_point {
    ($main:path) => {
        // SAFETY: the program is `no_main`, so nothing else defines this symbol.
        #[unsafe(no_mangle)]
        extern "C" fn main(
            count: ::std::ffi::c_int,
            values: *const *const ::std::ffi::c_char,
        ) -> ::std::ffi::c_int {
            let arguments = (0..count as usize).map(|index| {
                // SAFETY: libc passes `count` strings that live as long as the process.
                let text = unsafe { ::std::ffi::CStr::from_ptr(*values.add(index)) };
                ::std::os::unix::ffi::OsStringExt::from_vec(text.to_bytes().into())
            });
            $main(arguments.collect()).into()
        }
    };
}
