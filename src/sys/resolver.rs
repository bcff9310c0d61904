//! The C library's name resolver, as a static binary can use it.

/// For any source in nsswitch.conf but these two, glibc loads a module that was built for the
/// host's own C library, which can crash a static binary. Call this before the first lookup.
pub(crate) fn use_only_built_in_sources() {
    #[cfg(target_env = "gnu")]
    {
        use std::{
            ffi::{c_char, c_int},
            sync::Once,
        };

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
        }
        static DONE: Once = Once::new();
        // SAFETY: both arguments are C strings that live as long as the program.
        DONE.call_once(|| unsafe {
            __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
        });
    }
}
