//! `make test-gpu`: one program, with its fixtures inside, that checks Baton on the GPU it finds.

mod checks;
#[path = "../golden_model.rs"]
mod golden_model;

use std::panic::catch_unwind;
use std::process::ExitCode;

use baton_stages::frozen::Config;
use tch::Device;

fn main() -> ExitCode {
    let found = baton_torch_ext::device::load_cuda().map(|()| tch::Cuda::device_count());
    let Ok(gpus @ 1..) = found else {
        eprintln!("There is no GPU to check: {}", found.err().unwrap_or("CUDA finds none".into()));
        return ExitCode::FAILURE;
    };
    let (gpu, mut failed) = (Device::Cuda(0), 0);
    let mut report = |name: &str, check: &dyn Fn()| {
        let passed = catch_unwind(std::panic::AssertUnwindSafe(check)).is_ok();
        println!("{}  {name}", if passed { "ok    " } else { "FAILED" });
        failed += usize::from(!passed);
    };
    for (name, check) in checks::ALL {
        report(name, &|| check(gpu));
    }
    let two_gpus = "two GPUs, in one process and in two ranks over NCCL";
    match gpus {
        1 => println!("NOT RUN  {two_gpus}: there is only one"),
        _ => report(two_gpus, &|| checks::two_devices([gpu, Device::Cuda(1)])),
    }
    report("the benchmark", &|| {
        let speed = checks::samples_per_second(gpu, &Config::default(), 64);
        println!("        the full model trains at {speed:.0} samples a second in bf16");
    });
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
