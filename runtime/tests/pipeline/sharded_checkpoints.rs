//! Checkpoints of which each rank writes and reads its own part.

use std::fs;
use std::io;
use std::path::Path;

use baton_runtime::{Checkpoint, Error, Options, ProcessGroup, ShardedSnapshot, Split};

use crate::process_groups::{ranks, rig};
use crate::support::*;

/// Returns a net with a frozen layer, and with parameters that its first and last layers share.
fn net() -> Net {
    let mut net = chain(4, 0.2);
    net.layers[1].frozen = true;
    net.layers[3] = changed(net.layers[0].clone(), |tied| tied.name = "tied".to_owned());
    net
}

fn trained(net: &Net, split: &Split, group: &ProcessGroup) -> Rig {
    let mut rig = rig(net, split.clone(), &Options::default(), group);
    rig.train(updates(0..2)).unwrap();
    rig
}

fn save_on(size: usize, net: &Net, split: &Split, folder: &Path) {
    ranks(size, |group| {
        let rig = trained(net, split, group);
        ShardedSnapshot::take(&rig.pipeline, &7).unwrap().write(folder).unwrap();
    });
}

/// Saves the pipeline unsharded, and returns the bytes of that checkpoint's files. Only rank 0 gets any.
fn whole_files(rig: &Rig) -> Vec<Vec<u8>> {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("whole");
    Checkpoint::save(&rig.pipeline, &folder, &7).unwrap();
    let files = ["weights.safetensors", "optimizer.safetensors", "state.json"];
    files.iter().filter_map(|file| fs::read(folder.join(file)).ok()).collect()
}

#[test]
fn what_any_layout_has_saved_every_other_restores_to_the_bit() {
    let net = net();
    let layouts = [
        (1, net.unsplit()),
        (4, net.split(&[0, 1, 2, 3])),
        (3, replicated(&net.unsplit(), 3)),
        (4, replicated(&net.split(&[0, 0, 1, 1]), 2)),
        // A rank has two replicas, or devices of two.
        (2, replicated(&net.unsplit(), 4)),
        (2, replicated(&net.split(&[1, 0, 0, 0]), 3)),
    ];
    for (size, split) in &layouts {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("checkpoint");
        save_on(*size, &net, split, &folder);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2 * size + 2);
        let alone = trained(&net, split, &ProcessGroup::default());
        let expected = whole_files(&alone);
        assert_eq!(expected.len(), 3);

        let checkpoint = Checkpoint::open(&folder).unwrap();
        checkpoint.verify().unwrap();
        assert_eq!(checkpoint.caller_state::<u32>().unwrap(), 7);
        let file = checkpoint.weights().unwrap();
        let read = file.shapes().into_keys().map(|name| (name.clone(), file.read(&name).unwrap()));
        assert_eq!(bits(&read.collect()), bits(&alone.weights()));

        for (size, split) in &layouts {
            let restored = ranks(*size, |group| {
                let mut rig = rig(&net, split.clone(), &Options::default(), group);
                Checkpoint::open(&folder).unwrap().restore(&mut rig.pipeline).unwrap();
                whole_files(&rig)
            });
            assert!(restored[0] == expected, "{size} ranks, {} replicas", split.replicas);
        }
    }
}

#[test]
fn a_rank_restores_from_only_the_files_that_have_its_tensors_and_trains_on_to_the_same_bits() {
    let (net, parent) = (chain(4, 0.2), tempfile::tempdir().unwrap());
    let (split, folder) = (replicated(&net.split(&[0, 0, 1, 1]), 2), parent.path().join("all"));
    save_on(4, &net, &split, &folder);
    let mut unbroken = trained(&net, &split, &ProcessGroup::default());
    unbroken.train(updates(2..4)).unwrap();
    let weights = ranks(4, |group| {
        let (rank, own) = (group.rank(), parent.path().join(group.rank().to_string()));
        let shard = |set: &str, rank: usize| format!("{set}-{rank:05}-of-00004.safetensors");
        let shards = [shard("weights", rank), shard("weights", rank ^ 2), shard("optimizer", rank)];
        fs::create_dir(&own).unwrap();
        for file in shards.iter().map(String::as_str).chain(["state.json", "shards.json"]) {
            fs::copy(folder.join(file), own.join(file)).unwrap();
        }
        let mut rig = rig(&net, split.clone(), &Options::default(), group);
        Checkpoint::open(&own).unwrap().restore(&mut rig.pipeline).unwrap();
        rig.train(updates(2..4)).unwrap();
        bits(&rig.weights())
    });
    assert_eq!(weights[0], bits(&unbroken.weights()));
}

#[test]
fn owned_shards_are_written_on_another_thread_while_training_goes_on() {
    let (net, parent) = (net(), tempfile::tempdir().unwrap());
    let (split, folder) = (net.split(&[0, 1, 2, 2]), parent.path().join("later"));
    save_on(3, &net, &split, &parent.path().join("at-once"));
    ranks(3, |group| {
        let mut rig = trained(&net, &split, group);
        let shards = ShardedSnapshot::take(&rig.pipeline, &7).unwrap().into_owned().unwrap();
        // One rank is late, so the others' saves are still open during these updates.
        let mut train = || rig.train(updates(2..4)).unwrap();
        if group.rank() == 1 {
            train();
            assert!(!folder.exists());
            return shards.write(&folder).unwrap();
        }
        let folder = folder.clone();
        let writing = std::thread::spawn(move || shards.write(&folder));
        train();
        writing.join().unwrap().unwrap();
    });
    for file in fs::read_dir(parent.path().join("at-once")).unwrap().map(Result::unwrap) {
        assert!(fs::read(file.path()).unwrap() == fs::read(folder.join(file.file_name())).unwrap());
    }
}

#[test]
fn a_save_that_fails_on_one_rank_fails_alike_on_all_and_leaves_nothing() {
    let (net, parent) = (net(), tempfile::tempdir().unwrap());
    let (split, folder) = (net.split(&[0, 1, 2, 2]), parent.path().join("checkpoint"));
    let errors = ranks(3, |group| {
        let (rig, mut errors) = (trained(&net, &split, group), Vec::new());
        let take = || ShardedSnapshot::take(&rig.pipeline, &7).unwrap();
        for file in ["optimizer-00002-of-00003.safetensors", "state.json"] {
            group.exchange("the last save", ()).unwrap();
            if group.rank() == 0 {
                let partial = folder.with_extension("partial");
                fs::create_dir(&partial).unwrap();
                std::os::unix::fs::symlink("/dev/full", partial.join(file)).unwrap();
            }
            errors.push(message(take().write(&folder)));
        }
        errors.push(match (group.rank(), take()) {
            (1, shards) => shards.abandon(&folder, "no reason").to_string(),
            (_, shards) => message(shards.write(&folder)),
        });
        for quitter in [0, 2] {
            let shards = Some(take()).filter(|_| group.rank() != quitter);
            let given_up = format!("rank {quitter} has given up");
            shards
                .into_iter()
                .for_each(|it| assert_mentions(&message(it.write(&folder)), &[&given_up]));
        }
        errors.push(message(take().write_with(&folder, |name, fill| {
            assert_ne!(name, "state.json");
            if group.rank() == 1 { Err(io::Error::other("refused")) } else { fill(&mut io::sink()) }
        })));
        errors
    });
    assert!(errors.iter().all(|of_rank| *of_rank == errors[0]), "{errors:#?}");
    assert_mentions(&errors[0][0], &["checkpoint", "rank 2", "optimizer-00002", "No space left"]);
    assert_mentions(&errors[0][1], &["rank 0", "state.json", "No space left"]);
    assert_mentions(&errors[0][2], &["rank 1: no reason"]);
    assert_mentions(&errors[0][3], &["rank 1", "refused"]);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
}

#[test]
fn ranks_that_do_not_share_the_folder_or_that_find_it_taken_leave_no_checkpoint() {
    let (net, parent) = (net(), tempfile::tempdir().unwrap());
    fs::create_dir(parent.path().join("taken")).unwrap();
    ranks(2, |group| {
        let rig = trained(&net, &net.split(&[0, 0, 1, 1]), group);
        for (name, words) in [(&*group.rank().to_string(), "must share"), ("taken", "exists")] {
            let shards = ShardedSnapshot::take(&rig.pipeline, &7).unwrap();
            assert_mentions(&message(shards.write(&parent.path().join(name))), &[words]);
        }
    });
    assert!(!parent.path().join("0").exists());
    assert_eq!(fs::read_dir(parent.path().join("taken")).unwrap().count(), 0);
}

#[test]
fn a_changed_or_missing_shard_or_index_is_damage_and_another_model_is_not() {
    let (net, parent) = (chain(2, 0.0), tempfile::tempdir().unwrap());
    let folder = parent.path().join("checkpoint");
    save_on(2, &net, &net.split(&[0, 1]), &folder);
    let restore = |net: &Net| {
        let mut rig = Rig::new(net, net.unsplit());
        let before = bits(&rig.weights());
        let fault = Checkpoint::open(&folder).unwrap().restore(&mut rig.pipeline).unwrap_err();
        assert_eq!(bits(&rig.weights()), before);
        fault
    };
    let checkpoint = Checkpoint::open(&folder).unwrap();
    assert_eq!(checkpoint.files().len(), 5);
    for file in checkpoint.files().into_iter().map(|name| folder.join(name)) {
        let assert_damaged = || {
            for fault in [restore(&net), Checkpoint::open(&folder).unwrap().verify().unwrap_err()] {
                assert!(matches!(&fault, Error::Damaged { path, .. } if *path == file), "{fault}");
            }
        };
        let whole = fs::read(&file).unwrap();
        fs::write(&file, changed(whole.clone(), |bytes| *bytes.last_mut().unwrap() ^= 1)).unwrap();
        assert_damaged();
        fs::remove_file(&file).unwrap();
        assert_damaged();
        fs::write(&file, whole).unwrap();
    }
    let reshaped = changed(chain(2, 0.0), |net| net.layers[1].parameters[0].1 = vec![WIDTH, 9]);
    for (net, name) in [(chain(1, 0.0), "layer1"), (chain(3, 0.0), "layer2"), (reshaped, "layer1")]
    {
        let fault = restore(&net);
        assert!(matches!(fault, Error::File { .. }));
        assert_mentions(&fault.to_string(), &["shards.json", "another model", name]);
    }
}
