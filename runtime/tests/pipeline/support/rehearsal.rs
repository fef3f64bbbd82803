//! `BATON_REHEARSE_GPU` holds for a whole process, so a test that needs it starts another.

use std::process::Command;

/// Runs the tests that these arguments choose with the CPU taking a GPU's code. All must pass.
pub fn rehearse(arguments: &[&str]) {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    let output = tests.args(arguments).env("BATON_REHEARSE_GPU", "1").output().unwrap();
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && !stdout.contains(" 0 passed"), "{stdout}\n{stderr}");
}

/// Runs the calling test again as [`rehearse`] does, and `body` only then.
pub fn as_on_a_gpu(body: impl FnOnce()) {
    match std::env::var_os("BATON_REHEARSE_GPU") {
        Some(_) => body(),
        None => rehearse(&["--exact", std::thread::current().name().unwrap()]),
    }
}
