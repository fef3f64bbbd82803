//! Tells the code which FFmpeg it is built for.

use std::env;

fn main() {
    println!("cargo::rustc-check-cfg=cfg(ffmpeg_5)");
    // ffmpeg-sys-next sets this for 5.0 and all later versions.
    if env::var("DEP_FFMPEG_FFMPEG_5_0").is_ok_and(|value| value == "true") {
        println!("cargo::rustc-cfg=ffmpeg_5");
    }
    // This crate's tests then load the FFmpeg that they were built for. LD_LIBRARY_PATH would also
    // reach the programs that they start.
    println!("cargo::rerun-if-env-changed=FFMPEG_DIR");
    if let Ok(folder) = env::var("FFMPEG_DIR") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}/lib");
    }
}
