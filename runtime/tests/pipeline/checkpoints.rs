//! Saving under one split, going on under another, and files that cannot be used.

use std::fs;
use std::path::{Path, PathBuf};

use baton_runtime::{Checkpoint, Error, LossScaling, Options, Result, Snapshot, Split};
use tempfile::TempDir;

use crate::support::*;

const FILES: [&str; 3] = ["weights.safetensors", "optimizer.safetensors", "state.json"];

fn saved(rig: &Rig) -> (TempDir, PathBuf) {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("checkpoint");
    Checkpoint::save(&rig.pipeline, &folder, &("epoch", 7)).unwrap();
    (parent, folder)
}

fn saved_after_an_update(net: &Net) -> (TempDir, PathBuf) {
    let mut rig = Rig::new(net, net.unsplit());
    rig.train(updates(0..1)).unwrap();
    saved(&rig)
}

fn restore(folder: &Path, rig: &mut Rig) -> Result<()> {
    Checkpoint::open(folder)?.restore(&mut rig.pipeline)
}

/// Returns the file and the reason for which restoring fails. The pipeline must be left as it was.
fn refusal(folder: &Path, net: &Net) -> (String, String) {
    let mut rig = Rig::new(net, net.unsplit());
    let before = bits(&rig.weights());
    let Err(Error::File { path, reason } | Error::Damaged { path, reason }) =
        restore(folder, &mut rig)
    else {
        panic!("no file error")
    };
    assert_eq!(bits(&rig.weights()), before, "{reason}");
    (path.strip_prefix(folder).unwrap().display().to_string(), reason)
}

fn is_damaged(folder: &Path) -> bool {
    let fault = Checkpoint::open(folder).and_then(|checkpoint| checkpoint.verify()).unwrap_err();
    matches!(fault, Error::Damaged { .. })
}

#[test]
fn a_run_saved_on_four_stages_goes_on_with_the_same_bits_on_two_and_three() {
    let mut net = chain(4, 0.2);
    net.layers[1].frozen = true;
    net.layers[3] = changed(net.layers[0].clone(), |tied| tied.name = "tied".to_owned());
    let rig = |split: Split| {
        changed(Rig::new(&net, split), |rig| rig.optimizer.loss_scaling = LossScaling::LogMax)
    };
    let files = |rig: &Rig| {
        let (_parent, folder) = saved(rig);
        FILES.map(|file| fs::read(folder.join(file)).unwrap())
    };
    let mut unbroken = rig(net.split(&[0, 1, 2, 3]));
    unbroken.train(updates(0..3)).unwrap();
    let (_parent, folder) = saved(&unbroken);
    unbroken.train(updates(3..6)).unwrap();

    for devices in [[0, 0, 1, 1], [2, 1, 1, 0]] {
        let mut resumed = rig(net.split(&devices));
        restore(&folder, &mut resumed).unwrap();
        assert_eq!(resumed.train(updates(3..6)).unwrap()[0].update, 4);
        assert!(files(&resumed) == files(&unbroken));
    }
}

#[test]
fn a_checkpoint_gives_its_weights_progress_and_the_callers_state() {
    let net = chain(2, 0.0);
    let options = changed(Options::default(), |options| options.seed = 5);
    let mut rig = Rig::with_options(&net, net.split(&[0, 1]), &options);
    rig.train(updates(0..2)).unwrap();
    let (parent, folder) = saved(&rig);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 1);

    let checkpoint = Checkpoint::open(&folder).unwrap();
    assert_eq!(checkpoint.progress(), rig.pipeline.progress());
    assert_eq!(checkpoint.caller_state::<(String, u32)>().unwrap(), ("epoch".to_owned(), 7));
    assert_mentions(
        &message(checkpoint.caller_state::<bool>()),
        &["state.json", "another program"],
    );
    let file = checkpoint.weights().unwrap();
    let read = file.shapes().into_keys().map(|name| (name.clone(), file.read(&name).unwrap()));
    assert_eq!(bits(&read.collect()), bits(&rig.weights()));
}

#[test]
fn saving_over_a_checkpoint_is_refused_and_leaves_nothing_behind() {
    let net = chain(2, 0.0);
    let (parent, folder) = saved_after_an_update(&net);
    let result = Checkpoint::save(&Rig::new(&net, net.unsplit()).pipeline, &folder, &());
    assert_mentions(&message(result), &["checkpoint", "exists"]);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 1);
    assert_eq!(Checkpoint::open(&folder).unwrap().progress().updates(), 1);
}

#[test]
fn a_damaged_truncated_or_missing_file_is_named() {
    let net = chain(2, 0.0);
    let (_parent, folder) = saved_after_an_update(&net);
    for file in FILES {
        let path = folder.join(file);
        let whole = fs::read(&path).unwrap();
        let bad_header = changed(whole.clone(), |bytes| bytes[8..24].fill(0));
        let garbage = vec![0xff; whole.len()];
        for damaged in [&[][..], &whole[..5], &whole[..whole.len() - 1], &bad_header, &garbage] {
            fs::write(&path, damaged).unwrap();
            let (named, reason) = refusal(&folder, &net);
            assert_eq!(named, file);
            assert!(is_damaged(&folder), "{reason}");
            assert!(reason.starts_with("damaged") || reason.starts_with("not a whole"), "{reason}");
        }
        fs::remove_file(&path).unwrap();
        assert_eq!(refusal(&folder, &net).0, file);
        assert!(is_damaged(&folder));
        // A link to nothing, and a loop, which fails as a denied permission does but also for root.
        for target in ["unmounted", file] {
            std::os::unix::fs::symlink(target, &path).unwrap();
            assert!(!is_damaged(&folder), "{file} as a link to {target}");
            fs::remove_file(&path).unwrap();
        }
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn one_changed_bit_in_any_file_is_found() {
    let net = chain(2, 0.0);
    let (_parent, folder) = saved_after_an_update(&net);
    for file in FILES {
        let (path, whole) = (folder.join(file), fs::read(folder.join(file)).unwrap());
        // The caller's 7 in the state, and some of the data in the others.
        let at = whole.iter().rposition(|&byte| byte == b'7' || file != "state.json").unwrap();
        fs::write(&path, changed(whole.clone(), |bytes| bytes[at] ^= 1)).unwrap();
        let mismatch = "damaged: it does not match its checksum";
        assert_eq!(refusal(&folder, &net), (file.to_owned(), mismatch.to_owned()));
        assert!(is_damaged(&folder));
        fs::write(&path, whole).unwrap();
    }
    Checkpoint::open(&folder).unwrap().verify().unwrap();
}

#[test]
fn an_owned_snapshot_is_not_changed_by_later_updates() {
    let net = chain(2, 0.0);
    let mut rig = Rig::new(&net, net.split(&[0, 1]));
    rig.train(updates(0..1)).unwrap();
    let (parent, at_once) = saved(&rig);
    let snapshot = Snapshot::take(&rig.pipeline, &("epoch", 7)).unwrap().into_owned().unwrap();
    let weights: usize = rig.weights().values().map(|weight| weight.numel()).sum();
    assert_eq!(snapshot.bytes(), 3 * 4 * weights as u64);
    rig.train(updates(1..3)).unwrap();
    let later = parent.path().join("later");
    std::thread::scope(|scope| scope.spawn(|| snapshot.write(&later)).join()).unwrap().unwrap();
    for file in FILES {
        assert!(fs::read(later.join(file)).unwrap() == fs::read(at_once.join(file)).unwrap());
    }
}

#[test]
fn a_newer_format_asks_for_a_newer_baton() {
    let net = chain(2, 0.0);
    let (_parent, folder) = saved_after_an_update(&net);
    fs::write(folder.join("state.json"), r#"{"format_version": 4, "progress": []}"#).unwrap();
    assert_eq!(refusal(&folder, &net).1, "format 4 needs a newer Baton");
    assert!(!is_damaged(&folder));
}

#[test]
fn a_checkpoint_of_another_model_names_the_parameter_that_differs() {
    let (_parent, folder) = saved_after_an_update(&chain(2, 0.0));
    let reshaped = changed(chain(2, 0.0), |net| net.layers[1].parameters[0].1 = vec![WIDTH, 9]);
    for (net, name) in [
        (chain(1, 0.0), "layer1.bias"),
        (chain(3, 0.0), "layer2.bias"),
        (reshaped, "layer1.weight"),
    ] {
        let (file, reason) = refusal(&folder, &net);
        assert_eq!(file, "weights.safetensors");
        assert_mentions(&reason, &["another model", name]);
    }
}

#[test]
fn an_unfrozen_weight_counts_its_own_steps_also_across_a_resume() {
    let net = chain(2, 0.0);
    let frozen = changed(net.clone(), |net| net.layers[0].frozen = true);
    let mut first = Rig::new(&frozen, frozen.unsplit());
    first.train(updates(0..50)).unwrap();
    let resumed = |from: &Rig| {
        let mut rig = Rig::new(&net, net.split(&[0, 1]));
        rig.optimizer.weight_decay = 0.0;
        restore(&saved(from).1, &mut rig).unwrap();
        rig
    };
    let mut unbroken = resumed(&first);
    unbroken.train(updates(50..51)).unwrap();
    let step = (&unbroken.weights()["layer0.weight"] - &first.weights()["layer0.weight"]).abs();
    // As in PyTorch, a first step is as large as the learning rate.
    assert_near("the first step", &step, &step.full_like(0.01), 1e-3);

    let mut again = resumed(&unbroken);
    for rig in [&mut unbroken, &mut again] {
        rig.train(updates(51..53)).unwrap();
    }
    assert_eq!(bits(&again.weights()), bits(&unbroken.weights()));
}
