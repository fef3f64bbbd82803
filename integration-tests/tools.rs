//! Tests `doctor`, the schema, completions, and how the terminal is used.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use baton_torch_ext::device::libtorch_version;
use serde_json::Value;

use crate::support::{BATON, Scratch, fixture, oracle, repository, sample};

#[test]
fn doctor_reports_each_part_and_advises_on_those_that_are_absent() {
    let scratch = Scratch::new();
    scratch.write("cache", "a file in the cache's place");
    let found = scratch.json("doctor");
    let check = |name: &str| {
        found["checks"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()
    };
    let says = |name, key: &str, part: &str| check(name)[key].as_str().unwrap().contains(part);
    assert!(says("libtorch", "found", &format!("{}, loaded in /", libtorch_version())));
    assert!(says("FFmpeg", "found", "decodes H.264"));
    assert!(says("CUDA", "status", "absent") && says("CUDA", "advice", "driver"));
    assert!(says("cache", "advice", "XDG_CACHE_HOME") && says("memory", "found", "free"));
    assert_eq!(found["ok"], true);
}

#[test]
fn bash_completes_commands_options_and_their_values() {
    let scratch = Scratch::new();
    scratch.write("completions", scratch.run("completions bash").stdout);
    let complete = |words: &str| {
        let script = format!(
            "source ./completions; COMP_WORDS=(baton {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _baton baton ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[*]}}"
        );
        let mut bash = Command::new("bash");
        bash.args(["-c", &script]);
        scratch.run_with(bash, "").stdout.trim().to_owned()
    };
    let completed = ["rep", "train --res", "plan --schedule z"].map(complete);
    assert_eq!(completed, ["report", "--resume", "zero-bubble"]);
}

#[test]
fn colour_needs_a_terminal_and_no_no_color_and_a_pipe_gets_plain_lines() {
    let scratch = Scratch::new();
    let on_a_terminal = |no_color: &str| {
        let mut script = Command::new("script");
        script.args(["-qc", "\"$BATON\" --help", "/dev/null"]).env("BATON", BATON);
        script.env("TERM", "xterm").env("NO_COLOR", no_color).env_remove("CLICOLOR");
        scratch.run_with(script, "").stdout
    };
    assert!(on_a_terminal("").contains('\x1b'));
    let plain = on_a_terminal("1");
    assert!(plain.contains("First steps") && !plain.contains('\x1b'));
    let piped = scratch.run("train TINY --max-updates 2 --out run");
    piped.assert_says("Update 1/2");
    assert!(!(piped.stdout + &piped.stderr).contains(['\x1b', '\r']));
}

#[test]
#[ignore = "needs BATON_SAMPLES and BATON_ORACLE_PYTHON"]
fn the_schema_passes_every_sound_config_and_finds_typing_mistakes() {
    let scratch = Scratch::new();
    scratch.write("schema.json", scratch.run("schema").stdout);
    let tiny = fs::read_to_string(fixture("tiny.json")).unwrap();
    let tiny = tiny.replace("\"name\"", "\"$schema\": \"schema.json\", \"name\"");
    scratch.write("sound.json", &tiny);
    scratch.json("plan sound.json");
    let mistyped = tiny.replace("\"lr\"", "\"rl\"").replace("\"epochs\": 2", "\"epochs\": \"two\"");
    scratch.write("mistyped.json", mistyped);

    let mut files =
        ["schema.json", "mistyped.json", "sound.json"].map(|name| scratch.path(name)).to_vec();
    let published = ["target", "siblings/graphcore", "siblings/original", "siblings/monkfish"];
    let folders = published.map(|name| sample("configs").join(name));
    for folder in folders.into_iter().chain([repository("configs")]) {
        let listed = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        files.extend(listed.filter(|path| path.extension().is_some_and(|ending| ending == "json")));
    }
    let arguments: Vec<_> = files.iter().map(|file| file as &dyn AsRef<OsStr>).collect();
    let faults: Vec<Value> = serde_json::from_str(&oracle("schema.py", &arguments)).unwrap();
    assert!(faults.len() > 20);
    for (file, faults) in files[2..].iter().zip(&faults[1..]) {
        assert_eq!(faults.to_string(), "[]", "{file:?}");
    }
    let mistakes = faults[0].to_string();
    assert!(mistakes.contains("'rl' was unexpected"), "{mistakes}");
    assert!(mistakes.contains("$.trainer.epochs"), "{mistakes}");
}
