//! Builds the example that lies outside the workspace, and uses it as its author would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::runs::{logged_lines, send, wait_until};
use crate::support::{BATON, Finished, Scratch, column, repository};

/// Builds the example. It takes the workspace's versions, profile and target folder, so that little
/// is compiled again.
fn built() -> PathBuf {
    let (example, folder) =
        (repository("examples/own_trainer"), Path::new(BATON).parent().unwrap());
    fs::copy(repository("Cargo.lock"), example.join("Cargo.lock")).unwrap();
    let profile = folder.file_name().unwrap().to_str().unwrap().replace("debug", "dev");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(example).args(["build", "--offline", "--profile", &profile]);
    cargo.arg("--config").arg(repository("Cargo.toml"));
    cargo.arg("--target-dir").arg(folder.parent().unwrap());
    Finished::from(cargo.output().unwrap()).succeeded("cargo build");
    folder.join("own-trainer")
}

#[test]
#[ignore = "compiles a program"]
fn a_program_with_its_own_model_has_resume_signals_budgets_tune_and_the_report() {
    let (scratch, program) = (Scratch::new(), built());
    scratch.link("sine.json", &repository("examples/own_trainer/sine.json"));
    let run = |command: &str, status: i32| {
        let end = scratch.run_with(Command::new(&program), command);
        assert_eq!(end.status, Some(status), "{command}\n{}", end.stderr);
        end.stdout + &end.stderr
    };
    let here = "trainer.save_dir=. name=run";
    let mut endless = scratch
        .prepared(Command::new(&program), &format!("train sine.json {here} sine.epochs=1e6"));
    let mut endless = endless.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until(&mut endless, || logged_lines(&scratch) >= 5);
    send(&endless, "TERM");
    let stopped = Finished::from(endless.wait_with_output().unwrap());
    assert_eq!(stopped.status, Some(143), "{}", stopped.stderr);
    assert!(stopped.stdout.contains("Stopped by SIGTERM"), "{}", stopped.stderr);

    assert!(run("plan sine.json pipeline.device_memory=1KiB", 2).contains("does not fit"));
    run("tune sine.json pipeline.device_memory=1MiB", 0);
    let epochs = format!("sine.epochs={}", logged_lines(&scratch) / 32 + 10);
    assert!(run(&format!("train tuned.json {here} {epochs}"), 0).contains("Resuming from"));
    run(&format!("train sine.json name=unbroken pipeline.num_devices=1 {epochs}"), 0);
    assert!(scratch.export("run") == scratch.export("exps/unbroken"));
    let losses = column(&scratch.updates("run"), "/loss");
    assert!(losses[losses.len() - 1] < losses[0] / 100.0, "{losses:?}");

    run(&format!("report sine.json {here}"), 0);
    assert!(scratch.text("run/report.html").contains("dense[3]"));
    assert!(run("train sine.json sine.block=3", 2).contains("The nearest is `blocks`"));
}
