//! The C library's name resolver, as a static binary can use it.

/// For any source in nsswitch.conf but these two, glibc loads a module that was built for the
/// host's own C library, which can crash a static binary. Call this before the first lookup.
pub fn use_only_built_in_sources() {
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

/// Sends a DNS query to the servers in `resolv.conf`, over TCP if need be, and returns the reply.
pub fn exchange(query: &[u8]) -> Option<Vec<u8>> {
    use std::ffi::c_int;

    unsafe extern "C" {
        fn res_send(query: *const u8, length: c_int, reply: *mut u8, room: c_int) -> c_int;
    }
    let (length, mut reply) = (query.len().try_into().ok()?, vec![0; u16::MAX.into()]);
    // SAFETY: each buffer comes with its length, and the resolver's state is the thread's own.
    let length = unsafe { res_send(query.as_ptr(), length, reply.as_mut_ptr(), u16::MAX.into()) };
    reply.truncate(length.try_into().ok()?);
    Some(reply)
}
