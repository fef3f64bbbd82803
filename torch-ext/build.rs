//! Compiles the C++ shim against the libtorch that torch-sys found.

use std::path::{Path, PathBuf};

const FILES: [&str; 11] = [
    "shim",
    "memory",
    "gpu_memory",
    "kernels",
    "lists",
    "lstm",
    "c10d",
    "stream",
    "graph",
    "graph_watch",
    "imitation",
];

fn main() {
    let libraries = std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names its libtorch");
    let include = Path::new(&libraries).with_file_name("include");
    let header = std::fs::read_to_string(include.join("torch/headeronly/version.h"));
    let header = header.expect("this libtorch is too old: it has no torch/headeronly/version.h");
    let version = header.rsplit('"').nth(1).expect("the header ends with the version in quotes");
    // The shim depends on the layout of some of libtorch's classes, so no other version will do.
    let standard = match version.rsplit_once('.') {
        Some(("2.11", _)) => "c++17",
        Some(("2.16", _)) => "c++20",
        _ => {
            panic!("Baton needs libtorch 2.11 with tch 0.24, or 2.16 with 0.28. This is {version}")
        }
    };
    println!("cargo::rustc-env=BATON_LIBTORCH_VERSION={version}");
    let mut shim = cc::Build::new();
    shim.cpp(true)
        .std(standard)
        // It only passes calls on, and libtorch's headers take long to optimise.
        .opt_level(1)
        // GCC 12 sees one in libtorch's `IValue`, where there is none.
        .flag_if_supported("-Wno-stringop-overflow")
        .flag(format!("-isystem{}", include.display()))
        .flag(format!("-isystem{}", include.join("torch/csrc/api/include").display()))
        .define("GLOG_USE_GLOG_EXPORT", None)
        .define("USE_C10D_GLOO", None);
    // Clippy links nothing, and these take a minute. NCCL's file is still checked, since no test builds it.
    if std::env::var_os("CLIPPY_ARGS").is_none() {
        shim.files(FILES.map(|name| format!("shim/{name}.cpp")));
    }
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
    if shim.get_files().next().is_some() {
        shim.compile("baton_shim");
    }
    if cfg!(feature = "nccl") {
        println!("cargo::rustc-link-lib=torch_cuda");
        println!("cargo::rustc-link-lib=c10_cuda");
    }
    println!("cargo::rerun-if-changed=shim");
    println!("cargo::metadata=cpp_standard={standard}");
    println!("cargo::metadata=libtorch_lib={libraries}");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libraries}");
}
