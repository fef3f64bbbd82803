//! Loads the clips of a manifest or of a folder of shards for inference on one thread. `benchmarks/loader.py` runs it.
//!
//! Usage: `load_clips DATA FRAMES PASSES PIXELS`. It writes the values of a first
//! pass to the file `PIXELS` as raw f32, then prints the seconds that `PASSES` more of them take.

use std::error::Error;
use std::time::Instant;
use std::{env, fs};

use baton_data::{Dataset, Loader, LoaderOptions, Source, Split, Transform};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [data, frames, passes, pixels] = &arguments[..] else {
        return Err("usage: load_clips DATA FRAMES PASSES PIXELS".into());
    };
    let data = fs::canonicalize(data)?;
    let source = match data.parent().filter(|_| data.is_file()) {
        Some(folder) => Source::Manifest { data_dir: folder.to_owned(), manifest: data },
        None => {
            Source::WebDataset { cache: Some(data.join(".index")), data_dir: data, shards: None }
        }
    };
    let split = Split::Inference;
    let dataset = Dataset::open(&source, split)?;
    let transform = Transform::new(split, 224);
    let options = LoaderOptions::new(split, frames.parse()?, transform.clone());
    let clips = dataset.len();
    let loader = Loader::new(dataset, None, options);
    let pass = || loader.stream(0, 0..clips, 1).collect::<Result<Vec<_>, _>>();

    let samples = pass()?.into_iter().flat_map(|loaded| loaded.sample);
    let values = samples.flat_map(|clip| transform.normalised(clip.frames));
    fs::write(pixels, values.flat_map(f32::to_ne_bytes).collect::<Vec<_>>())?;
    let start = Instant::now();
    for _ in 0..passes.parse::<usize>()? {
        pass()?;
    }
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}
