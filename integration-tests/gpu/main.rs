//! Runs the bundle's checks of the library, as one program with its fixtures inside.

mod checks;
#[path = "../golden_model.rs"]
mod golden_model;

use std::process::ExitCode;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow, bail, ensure};
use baton_data::shapes;
use baton_runtime::Rendezvous;
use baton_torch_ext::kernels::vetted;
use tch::{Device, Kind, Tensor};

const USAGE: &str = "usage, where a DEVICE is a GPU's number or `cpu`:
  gpu-check list                  names the checks
  gpu-check check NAME DEVICE     runs one
  gpu-check operations GPU        compares those that only CUDA has with their plain paths
  gpu-check pair DEVICE DEVICE    runs a pipeline over two devices
  gpu-check rank DEVICE DEVICE    the same as rank $RANK of two, which meet on loopback at $MASTER_PORT
  gpu-check clips FOLDER SIDE     writes mp4 files of moving shapes";

/// The program exits with this status if all has run, but on a dry GPU, which gives no numbers to
/// compare.
const WITHOUT_NUMBERS: u8 = 3;

fn main() -> Result<ExitCode> {
    // The bundle reads the runtime's warnings.
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["list"] => checks::ALL.iter().for_each(|(name, _)| println!("{name}")),
        ["check", name, on] => {
            let check = checks::ALL.iter().find(|check| check.0 == name);
            check.context("no check has that name")?.1(device(on)?)
        }
        ["operations", gpu] if gpu != "cpu" => {
            let wrong = vetted::disagreements(device(gpu)?)?;
            ensure!(wrong.is_empty(), "these disagree: {}", wrong.join("; "));
        }
        ["pair", first, second] => checks::two_devices([device(first)?, device(second)?]),
        ["rank", first, second] => {
            let number = |name| std::env::var(name).with_context(|| format!("{name} is not set"));
            let (rank, port) = (number("RANK")?.parse()?, number("MASTER_PORT")?.parse()?);
            let rendezvous = Rendezvous::new(rank, 2, "127.0.0.1", port);
            checks::as_rank(rendezvous, [device(first)?, device(second)?])
        }
        ["clips", folder, side] => {
            shapes::write(folder.as_ref(), &shapes::Options::new(side.parse()?, 1))?
        }
        _ => bail!(USAGE),
    }
    Ok(ExitCode::from(if golden_model::has_numbers() { 0 } else { WITHOUT_NUMBERS }))
}

fn device(name: &str) -> Result<Device> {
    if name == "cpu" {
        return Ok(Device::Cpu);
    }
    let gpu = Device::Cuda(name.parse().context(USAGE)?);
    baton_torch_ext::device::load_cuda().map_err(|cause| anyhow!("CUDA is unusable: {cause}"))?;
    if Tensor::f_ones([1], (Kind::Float, gpu))?.f_double_value(&[0])? == 0.0 {
        golden_model::IS_DRY.store(true, Ordering::Relaxed);
    }
    Ok(gpu)
}
