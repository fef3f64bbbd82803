//! Compiles the C++ shim against the libtorch that torch-sys found.

use std::path::{Path, PathBuf};

fn main() {
    let libraries = std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names its libtorch");
    let include = Path::new(&libraries).with_file_name("include");
    let mut shim = cc::Build::new();
    shim.cpp(true)
        .std("c++17")
        // It only passes calls on, and libtorch's headers take long to optimise.
        .opt_level(1)
        .flag(format!("-isystem{}", include.display()))
        .flag(format!("-isystem{}", include.join("torch/csrc/api/include").display()))
        .define("GLOG_USE_GLOG_EXPORT", None)
        .define("USE_C10D_GLOO", None)
        .files([
            "shim/shim.cpp",
            "shim/memory.cpp",
            "shim/kernels.cpp",
            "shim/c10d.cpp",
            "shim/stream.cpp",
        ]);
    if cfg!(feature = "nccl") {
        // NVIDIA's wheels lie beside torch's, unless this names their folder.
        println!("cargo::rerun-if-env-changed=BATON_NVIDIA");
        let beside = || Path::new(&libraries).join("../../nvidia");
        let nvidia = std::env::var_os("BATON_NVIDIA").map_or_else(beside, PathBuf::from);
        for headers in ["cu13/include", "cu13/include/cccl", "nccl/include"] {
            shim.flag(format!("-isystem{}", nvidia.join(headers).display()));
        }
        shim.define("USE_C10D_NCCL", None).file("shim/nccl.cpp");
    }
    shim.compile("baton_shim");
    if cfg!(feature = "nccl") {
        println!("cargo::rustc-link-lib=torch_cuda");
        println!("cargo::rustc-link-lib=c10_cuda");
    }
    println!("cargo::rerun-if-changed=shim");
    println!("cargo::metadata=libtorch_lib={libraries}");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libraries}");
}
