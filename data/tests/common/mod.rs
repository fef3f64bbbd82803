//! Holds the helpers that the test programs share.
#![allow(dead_code, reason = "each test program uses a part")]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use baton_data::{
    Dataset, Item, Loader, LoaderOptions, Pixels, Result, Source, Split, Tokenizer, Transform,
};

/// This tokenizer's vocabulary is `[PAD] [UNK] [CLS] [SEP] a b c [ ] sep`.
pub const TOKENIZER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/common/tokenizer.json");

/// A colour value may differ from the `ffmpeg` program's by this much, on a scale of 255.
const COLOUR_ROUNDING: f32 = 3.01;

pub fn write(folder: &Path, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    path
}

pub fn open_manifest(folder: &Path, name: &str) -> Result<Dataset> {
    let source = Source::Manifest { data_dir: folder.to_owned(), manifest: name.into() };
    Dataset::open(&source, Split::Training)
}

/// Lists each item as `relative path=caption+caption`.
pub fn listing(dataset: &Dataset, folder: &Path) -> Vec<String> {
    let line = |item: Result<Item>| {
        let Item { location, captions } = item.unwrap();
        let (path, segment) = location.map(|it| (it.path(), it.segment)).unwrap();
        let segment = segment.map(|segment| format!(" {segment}")).unwrap_or_default();
        format!("{}{segment}={}", path.strip_prefix(folder).unwrap().display(), captions.join("+"))
    };
    dataset.items().map(line).collect()
}

/// Lists the rows, files and samples that were left out, without the folder's path.
pub fn dropped(dataset: &Dataset, folder: &Path) -> Vec<String> {
    let folder = format!("{}/", folder.display());
    dataset.dropped_rows().iter().map(|row| row.to_string().replace(&folder, "")).collect()
}

/// Returns the normalised frames of each item, or the first error.
pub fn load_all(dataset: &Dataset, options: LoaderOptions) -> Result<Vec<Vec<f32>>> {
    let transform = options.transform.clone();
    let stream = Loader::new(dataset.clone(), None, options).stream(0, 0..dataset.len(), 1);
    stream.map(|loaded| Ok(transform.normalised(loaded?.sample.unwrap().frames))).collect()
}

pub fn open_shards(folder: &Path, cache: Option<&Path>) -> Result<Dataset> {
    let (data_dir, cache) = (folder.to_owned(), cache.map(Path::to_owned));
    Dataset::open(&Source::WebDataset { data_dir, shards: None, cache }, Split::Training)
}

/// Returns the bytes that this thread has read from any file so far.
pub fn bytes_read() -> u64 {
    figure("/proc/thread-self/io", "rchar:")
}

pub fn peak_bytes() -> u64 {
    figure("/proc/self/status", "VmHWM:") << 10
}

fn figure(file: &str, name: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap();
    text.split_whitespace().skip_while(|word| *word != name).nth(1).unwrap().parse().unwrap()
}

/// Returns options that leave the central `side` pixels of a frame with that short side as they are,
/// from 0 to 255.
pub fn options(split: Split, num_frames: usize, side: usize) -> LoaderOptions {
    let mut transform = Transform::new(split, side);
    transform.center_crop = side;
    (transform.norm_mean, transform.norm_std) = ([0.0; 3], [1.0 / 255.0; 3]);
    LoaderOptions::new(split, num_frames, transform)
}

pub fn loader(dataset: Dataset, options: LoaderOptions) -> Loader {
    Loader::new(dataset, Tokenizer::open(Path::new(TOKENIZER), 8).unwrap(), options)
}

/// Returns the frames of a dataset that holds only `file`.
pub fn load_file(file: &Path, options: LoaderOptions) -> Result<Vec<f32>> {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "one.csv", format!("path,caption\n\"{}\",a\n", file.display()));
    let transform = options.transform.clone();
    let loader = loader(open_manifest(folder.path(), "one.csv")?, options);
    Ok(transform.normalised(loader.stream(0, 0..1, 1).next().unwrap()?.sample.unwrap().frames))
}

/// Unwraps the frames of the training transform.
pub fn bytes(frames: &Pixels) -> &[u8] {
    let Pixels::Bytes(bytes) = frames else { panic!("the frames are not bytes") };
    bytes
}

/// Unwraps the frames of the inference transform.
pub fn values(frames: &Pixels) -> &[f32] {
    let Pixels::Normalised(values) = frames else { panic!("the frames are rounded") };
    values
}

/// Reads a path from a variable that an ignored test cannot do without.
pub fn required_path(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("this test needs {variable}")).into()
}

pub fn output_of(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// Runs `ffmpeg ARGUMENTS name` in `folder`.
pub fn ffmpeg(folder: &Path, arguments: &str, name: &str) -> PathBuf {
    let path = folder.join(name);
    let mut command = Command::new("ffmpeg");
    command.current_dir(folder).args(["-v", "error", "-y"]).args(words(arguments));
    output_of(command.arg(&path));
    path
}

/// Splits the `ffmpeg` program's arguments. Version 4.4 has only `-vsync`, and 9 only `-fps_mode`.
fn words(arguments: &str) -> impl Iterator<Item = &str> {
    static HAS_FPS_MODE: LazyLock<bool> = LazyLock::new(|| {
        let help = output_of(Command::new("ffmpeg").args(["-h", "long"]));
        String::from_utf8_lossy(&help).contains("\n-fps_mode")
    });
    let renamed = |word| if word == "-vsync" && *HAS_FPS_MODE { "-fps_mode" } else { word };
    arguments.split_whitespace().map(renamed)
}

/// Holds every frame of a file, as the `ffmpeg` program decodes it.
pub struct FullDecode {
    file: PathBuf,
    width: usize,
    height: usize,
    header_len: usize,
    /// These are PPM pictures of one size, end to end.
    pictures: Vec<u8>,
}

impl FullDecode {
    pub fn of(file: &Path) -> Self {
        let arguments = words("-vsync passthrough -pix_fmt rgb24 -c:v ppm -f image2pipe -");
        let pictures =
            output_of(Command::new("ffmpeg").args(["-v", "error", "-i"]).arg(file).args(arguments));
        let header = String::from_utf8_lossy(&pictures[..pictures.len().min(20)]).into_owned();
        let mut sides = header.split_whitespace().skip(1).map(|side| side.parse().unwrap());
        let (width, height) = (sides.next().unwrap(), sides.next().unwrap());
        let header_len = format!("P6\n{width} {height}\n255\n").len();
        Self { file: file.to_owned(), width, height, header_len, pictures }
    }

    pub fn frame_count(&self) -> usize {
        self.pictures.len() / self.picture_len()
    }

    fn picture_len(&self) -> usize {
        self.header_len + self.width * self.height * 3
    }

    /// Checks the central square of each frame that inference takes when asked for `wanted`.
    pub fn assert_loader_agrees(&self, wanted: usize) {
        let side = self.width.min(self.height);
        let frames = load_file(&self.file, options(Split::Inference, wanted, side)).unwrap();
        assert_eq!(frames.len(), wanted * 3 * side * side);
        self.assert_has(&frames, 0..self.frame_count());
    }

    /// Checks that these `frames` are those that inference takes from that range of the file's.
    pub fn assert_has(&self, frames: &[f32], range: std::ops::Range<usize>) {
        let side = self.width.min(self.height);
        let wanted = frames.len() / (3 * side * side);
        let margin = |length: usize| ((length - side) as f64 / 2.0).round_ties_even() as usize;
        let (top, left) = (margin(self.height), margin(self.width));
        for (segment, frame) in frames.chunks(3 * side * side).enumerate() {
            let index = range.start + middle_frame(segment, wanted, range.len());
            let expected = &self.pictures[index * self.picture_len() + self.header_len..];
            let differences = frame.iter().enumerate().map(|(at, value)| {
                let (channel, y, x) = (at / (side * side), at / side % side, at % side);
                let expected =
                    f32::from(expected[((top + y) * self.width + left + x) * 3 + channel]);
                (value - expected).abs()
            });
            let (worst, file) = (differences.fold(0.0, f32::max), self.file.display());
            assert!(worst <= COLOUR_ROUNDING, "{file}, frame {index}: off by {worst}");
        }
    }
}

fn middle_frame(segment: usize, wanted: usize, count: usize) -> usize {
    if count < wanted {
        return segment * count / wanted;
    }
    (segment * count / wanted + (segment + 1) * count / wanted - 1) / 2
}
