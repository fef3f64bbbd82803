//! The process's limit on open files.

/// Raises it as far as is allowed. The usual soft limit of 1,024 is reached by the backends of a few dozen
/// ranks, or by the shards of a few hundred.
pub fn raise_open_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take a pointer to one live `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}
