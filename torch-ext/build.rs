//! Compiles the C++ shim against the libtorch that torch-sys found.

use std::path::Path;

fn main() {
    let libraries = std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names its libtorch");
    let include = Path::new(&libraries).with_file_name("include");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .flag(format!("-isystem{}", include.display()))
        .define("GLOG_USE_GLOG_EXPORT", None)
        .files(["shim/shim.cpp", "shim/memory.cpp"])
        .compile("baton_shim");
    println!("cargo::rerun-if-changed=shim");
    println!("cargo::metadata=libtorch_lib={libraries}");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libraries}");
}
