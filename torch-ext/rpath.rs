//! The build script of every crate that links libtorch.
//!
//! Link arguments do not pass on to dependent crates, so each binary and test records for itself
//! where libtorch is. That is what lets it run with no environment variable set.

fn main() {
    let libraries = std::env::var("DEP_BATON_TORCH_EXT_LIBTORCH_LIB")
        .expect("a crate with this build script depends on baton-torch-ext");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libraries}");
    println!("cargo::rerun-if-env-changed=LIBTORCH");
}
