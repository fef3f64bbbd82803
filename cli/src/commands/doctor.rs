//! `baton doctor` says what this machine has, and what to do about what it lacks.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use baton_data::media;
use baton_torch_ext::{device, kernels};
use baton_trainer::setup::{
    cores, cpu_is_fast_in, default_threads, free_bytes, gpu_is_present, usable_gpus,
};
use baton_trainer::text::{counted, printable};
use baton_trainer::{Outcome, Session, files};
use bytesize::ByteSize;
use serde_json::json;
use tch::{Device, Kind, Tensor};

/// The full video model takes this much to train on a CPU.
const AMPLE_MEMORY: u64 = 6 << 30;

enum Finding {
    Sound(String),
    /// Baton can do without this. The second text says how to get it.
    Absent(String, &'static str),
    /// This will fail a run. The second text is the remedy.
    Broken(String, &'static str),
}

use Finding::*;

/// Prints its findings before it fails, so that a script gets both them and the exit status.
pub fn run(session: &Session) -> Result<Outcome> {
    let mut findings = vec![("libtorch", libtorch()), ("CPU", cpu()), ("memory", memory()?)];
    let (cuda, gpus) = cuda();
    findings.push(("CUDA", cuda));
    findings.extend((0..gpus).map(|index| ("GPU", gpu(index))));
    findings.extend([("NCCL", nccl(gpus)), ("FFmpeg", ffmpeg())]);
    findings.extend([("buckets", buckets()), ("hub", hub()), ("cache", cache())]);

    let (mut lines, mut checks) =
        (vec![format!("baton {}", env!("CARGO_PKG_VERSION"))], Vec::new());
    for (name, finding) in &findings {
        let (status, found, advice) = match finding {
            Sound(found) => ("ok", found, None),
            Absent(found, advice) => ("absent", found, Some(advice)),
            Broken(found, advice) => ("broken", found, Some(advice)),
        };
        lines.push(format!("{status:7} {name:9} {}", printable(found)));
        lines.extend(advice.map(|advice| format!("{:18}{advice}", "")));
        checks.push(json!({"name": name, "status": status, "found": found, "advice": advice}));
    }
    let broken = findings.iter().filter(|(_, finding)| matches!(finding, Broken(..))).count();
    let json = json!({"ok": broken == 0, "version": env!("CARGO_PKG_VERSION"), "checks": checks});
    let outcome = Outcome { json, text: lines.join("\n") };
    if broken == 0 {
        return Ok(outcome);
    }
    session.print(outcome)?;
    Err(anyhow!("{} failed", counted(broken, "check")))
}

fn libtorch() -> Finding {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let file = maps.lines().find(|line| line.ends_with("/libtorch_cpu.so"));
    let folder = file.and_then(|line| Path::new(&line[line.find('/')?..]).parent());
    let place = folder.map(|folder| format!(" in {}", folder.display())).unwrap_or_default();
    let found = format!("built for {}, loaded{place}", device::libtorch_version());
    match multiplies(Device::Cpu) {
        Ok(()) => Sound(found),
        Err(fault) => {
            Broken(format!("{found}, but {fault}"), "Install that version of libtorch again")
        }
    }
}

fn multiplies(device: Device) -> Result<()> {
    let ones = Tensor::f_ones([8, 8], (Kind::Float, device))?;
    let sum = ones.f_mm(&ones)?.f_sum(None)?.f_double_value(&[])?;
    ensure!(sum == 512.0, "a matrix product comes out wrong");
    Ok(())
}

fn cpu() -> Finding {
    let (cores, threads) = (cores(), default_threads());
    let half =
        if cpu_is_fast_in(Kind::BFloat16) { "bf16 is fast" } else { "half precision runs as f32" };
    let found = format!(
        "{}, by default as up to {} of {}; {half}",
        counted(cores, "core"),
        counted(cores / threads, "device"),
        counted(threads, "thread")
    );
    match kernels::are_available() {
        true => Sound(found),
        false => Absent(
            format!("{found}; no AVX2"),
            "libtorch's kernels run in place of Baton's, which is slower",
        ),
    }
}

fn memory() -> Result<Finding> {
    let free = free_bytes(Device::Cpu)?;
    let found = format!("{} free", ByteSize(free));
    Ok(match free >= AMPLE_MEMORY {
        true => Sound(found),
        false => Absent(
            found,
            "The full video model wants about 6 GiB. The demo and the tiny configs fit",
        ),
    })
}

/// Checks CUDA, and also returns the number of GPUs.
fn cuda() -> (Finding, usize) {
    if !gpu_is_present() {
        let advice = "Baton runs on the CPU. For a GPU, install NVIDIA's driver 580 or later, and check CUDA_VISIBLE_DEVICES";
        return (Absent("no NVIDIA GPU is visible".to_owned(), advice), 0);
    }
    match usable_gpus() {
        Ok(count) => (Sound(counted(count, "GPU")), count),
        Err(cause) => (Broken(cause, "Until that is mended, give --accelerator cpu"), 0),
    }
}

fn gpu(index: usize) -> Finding {
    let device = Device::Cuda(index);
    match free_bytes(device).and_then(|free| multiplies(device).map(|()| free)) {
        Ok(free) => Sound(format!("number {index} has {} free", ByteSize(free))),
        Err(fault) => Broken(
            fault.to_string(),
            "A V100 or P100 needs a libtorch for CUDA 12; see docs/install.md",
        ),
    }
}

fn nccl(gpus: usize) -> Finding {
    match (cfg!(feature = "nccl"), gpus) {
        (true, _) => Sound("built in".to_owned()),
        (false, 0) => Sound("not built in, and not needed without GPUs".to_owned()),
        (false, _) => Absent(
            "not built in, so GPUs of different processes talk through the host".to_owned(),
            "Install the wheel, or run `make build` on this machine",
        ),
    }
}

fn ffmpeg() -> Finding {
    let Some(library) = media::ffmpeg() else {
        let advice = "For videos and images, build without --no-default-features";
        return Absent("this build has no `video` feature".to_owned(), advice);
    };
    let codecs = |present: bool| {
        let found = library.decoders.iter().filter(|decoder| decoder.1 == present);
        Vec::from_iter(found.map(|decoder| decoder.0)).join(", ")
    };
    let found = format!("libavcodec {}, which decodes {}", library.version, codecs(true));
    match codecs(false).as_str() {
        "" => Sound(found),
        absent => Absent(
            format!("{found}, but not {absent}"),
            "For such files, install a fuller build of FFmpeg",
        ),
    }
}

fn buckets() -> Finding {
    let advice = "For s3:// and gs:// paths, build with --features buckets";
    match cfg!(feature = "buckets") {
        true => Sound("built in".to_owned()),
        false => Absent("this build has no `buckets` feature".to_owned(), advice),
    }
}

fn hub() -> Finding {
    let advice = "To download pretrained models, build with --features hub";
    match cfg!(feature = "hub") {
        true => Sound("built in".to_owned()),
        false => Absent("this build has no `hub` feature".to_owned(), advice),
    }
}

fn cache() -> Finding {
    let advice =
        "Layers are measured anew at each start. Set XDG_CACHE_HOME to a folder that you can write";
    let Some(folder) = files::cache() else {
        return Absent("there is no home folder".to_owned(), advice);
    };
    match std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder)) {
        Ok(_) => Sound(folder.display().to_string()),
        Err(error) => Absent(format!("{}: {error}", folder.display()), advice),
    }
}
