//! Converts one item to the files of a prepared sample.

use std::io::{self, Write};

use serde_json::json;

use super::{Options, Totals};
use crate::frames::Decoded;
use crate::{Error, Item, Location, Result, Skipped};

const BLOCK: u64 = 512;

pub(super) struct Sample {
    /// Each file has its ending here.
    files: [(&'static str, Vec<u8>); 3],
    totals: Totals,
}

impl Sample {
    /// The inner error is the file's own fault.
    pub fn of(item: Item, options: &Options) -> Result<std::result::Result<Self, Skipped>> {
        let Item { location, captions } = item;
        let location =
            location.ok_or_else(|| Error::new("synthetic data has no files to prepare"))?;
        let (media, totals) = match convert(&location, options)? {
            Ok(converted) => converted,
            Err(reason) => return Ok(Err(Skipped { path: location.path(), reason })),
        };
        let mut notes = json!({"captions": captions, "source": location.path().to_string_lossy()});
        if let Some(segment) = location.segment {
            [notes["start"], notes["end"]] = segment.seconds().map(Into::into);
        }
        let text = captions.into_iter().next().unwrap_or_default();
        let ending = if totals.videos > 0 { "mp4" } else { "jpg" };
        let files = [("json", notes.to_string().into()), ("txt", text.into()), (ending, media)];
        Ok(Ok(Self { files, totals }))
    }

    /// Adds the files under this key, and returns the sample's figures.
    pub fn append(
        mut self,
        key: &str,
        archive: &mut tar::Builder<impl Write>,
    ) -> io::Result<Totals> {
        for (ending, contents) in self.files {
            let mut header = tar::Header::new_ustar();
            header.set_size(contents.len() as u64);
            header.set_mode(0o644);
            header.set_mtime(0);
            header.set_uid(0);
            header.set_gid(0);
            archive.append_data(&mut header, format!("{key}.{ending}"), &contents[..])?;
            self.totals.bytes[1] += BLOCK + (contents.len() as u64).next_multiple_of(BLOCK);
        }
        Ok(self.totals)
    }
}

/// Returns the contents of an MP4 file, or of a JPEG file if there is only one frame.
#[cfg(feature = "video")]
fn convert(location: &Location, options: &Options) -> Result<Decoded<(Vec<u8>, Totals)>> {
    use std::cell::Cell;
    use std::sync::atomic::AtomicBool;

    use crate::frames::Size;
    use crate::{Image, video};

    let (count, seconds) = (Cell::new(0), Cell::new(0.0));
    let keep = |image: Image| {
        let scale = (options.short_side as f64 / image.width.min(image.height) as f64).min(1.0);
        let [width, height] =
            [image.width, image.height].map(|side| (side as f64 * scale).round() as usize);
        let size = Size { width, height };
        let jpeg = video::jpeg(&image, size, options.quantiser).map_err(|fault| fault.to_string());
        ([image.width * image.height, width * height].map(|it| it as u64), size, jpeg)
    };
    let read = location.read(|file| {
        let pace = video::Pace::of(file, location.segment.is_some())?;
        let choose = |available: usize| {
            count.set(available);
            // An animation that states no rate keeps all of its frames.
            seconds.set(pace.unwrap_or(video::Pace::Rate(options.fps)).seconds(available));
            let wanted = ((seconds.get() * options.fps).round() as usize).max(options.least_frames);
            let kept = wanted.min(options.most_frames).clamp(1, available);
            (0..kept).map(|part| (2 * part + 1) * available / (2 * kept)).collect()
        };
        let frames =
            video::read_frames(file, location.segment, &choose, &keep, &AtomicBool::new(false));
        frames.map(|frames| (frames, if location.segment.is_some() { 0 } else { file.len() }))
    })?;
    let (frames, bytes) = match read {
        Ok(read) => read,
        Err(reason) => return Ok(Err(reason)),
    };
    let pictures: Vec<&[u8]> = match frames.iter().map(|(.., jpeg)| jpeg.as_deref()).collect() {
        Ok(pictures) => pictures,
        Err(reason) => return Ok(Err(format!("its frames cannot be written as JPEG: {reason}"))),
    };
    let (pixels, size, _) = frames[0];
    let totals = Totals { items: 1, pixels, bytes: [bytes, 0], ..Totals::default() };
    if count.get() == 1 {
        return Ok(Ok((pictures[0].to_vec(), totals)));
    }
    let video = video::motion_jpeg(&pictures, size, seconds.get()).map_err(|fault| {
        Error::in_file(
            &location.path(),
            format!("cannot write its frames to a file in TMPDIR: {fault}"),
        )
    })?;
    let frames = [count.get() as u64, frames.len() as u64];
    Ok(Ok((video, Totals { videos: 1, seconds: seconds.get(), frames, ..totals })))
}

#[cfg(not(feature = "video"))]
fn convert(_: &Location, _: &Options) -> Result<Decoded<(Vec<u8>, Totals)>> {
    crate::frames::check_media_support().map(|()| Err(String::new()))
}
