//! Compiles the C++ shim against the libtorch that torch-sys found.

fn main() {
    println!("cargo::rerun-if-changed=shim");
    // Clippy links nothing.
    #[cfg(feature = "shim")]
    if std::env::var_os("CLIPPY_ARGS").is_none() {
        let libraries =
            std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names its libtorch");
        let include = std::path::Path::new(&libraries).with_file_name("include");
        let standard =
            std::env::var("DEP_BATON_TORCH_EXT_CPP_STANDARD").expect("baton-torch-ext names it");
        cc::Build::new()
            .cpp(true)
            .std(&standard)
            .opt_level(1)
            // GCC 12 sees one in libtorch's `IValue`, where there is none.
            .flag_if_supported("-Wno-stringop-overflow")
            .flag(format!("-isystem{}", include.display()))
            .file("shim/dispatch.cpp")
            .compile("baton_dispatch");
    }
}
