//! Holds an index's embeddings, and lays them out as the tensors of their file.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::folder::Stamp;

/// The file has these tensors, and its checksum takes them in this order. Only an index of segments has
/// the last.
const TENSORS: [&str; 5] = ["video", "stamps", "paths", "folder", "times"];

#[derive(Default)]
pub struct Videos {
    /// This path is absolute.
    pub folder: PathBuf,
    /// Each path is relative to the folder, and has its file's stamp and at least one row.
    pub files: BTreeMap<PathBuf, (Stamp, Vec<Row>)>,
}

pub struct Row {
    /// These are a segment's start and end, in seconds.
    pub times: Option<[f64; 2]>,
    /// It has unit length.
    pub embedding: Vec<f32>,
}

/// These are the bytes of the [`TENSORS`].
pub struct Columns<T>(pub [T; 5]);

impl<'a> Columns<&'a [u8]> {
    pub fn of(tensors: &SafeTensors<'a>) -> Result<Self> {
        let [values, stamps, paths, folder, times] =
            TENSORS.map(|name| tensors.tensor(name).map(|it| it.data()));
        Ok(Self([values?, stamps?, paths?, folder?, times.unwrap_or_default()]))
    }

    pub fn videos(&self, width: usize) -> Result<Videos> {
        let [values, stamps, paths, folder, times] = self.0;
        let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
        let paths: Vec<_> = paths.split_inclusive(|&byte| byte == 0).collect();
        let (stamps, values, times) =
            (stamps.as_chunks().0, values.as_chunks().0, times.as_chunks().0);
        let lengths = (3 * paths.len(), width.saturating_mul(paths.len()));
        let agree =
            (stamps.len(), values.len()) == lengths && [0, 2 * paths.len()].contains(&times.len());
        ensure!(agree, "its tensors' lengths disagree");
        let is_finite = |&value| f32::from_le_bytes(value).is_finite();
        ensure!(values.iter().all(is_finite), "an embedding is not finite");
        let mut times = times.as_chunks::<2>().0.iter().map(|pair| pair.map(f64::from_le_bytes));
        let mut videos = Videos { folder: path(folder), files: BTreeMap::new() };
        for ((ended, stamp), row) in
            paths.iter().zip(stamps.as_chunks::<3>().0).zip(values.chunks(width))
        {
            let file = videos.files.entry(path(&ended[..ended.len() - 1]));
            let (_, rows) = file.or_insert_with(|| (stamp.map(i64::from_le_bytes), Vec::new()));
            let embedding = row.iter().copied().map(f32::from_le_bytes).collect();
            rows.push(Row { times: times.next().filter(|it| !it[0].is_nan()), embedding });
        }
        Ok(videos)
    }
}

impl Columns<Vec<u8>> {
    pub fn tensors(&self, width: usize) -> Result<Vec<(&'static str, TensorView<'_>)>> {
        let [values, stamps, paths, folder, times] = &self.0;
        let rows = stamps.len() / size_of::<Stamp>();
        let mut tensors = vec![
            TensorView::new(Dtype::F32, vec![rows, width], values)?,
            TensorView::new(Dtype::I64, vec![rows, 3], stamps)?,
            TensorView::new(Dtype::U8, vec![paths.len()], paths)?,
            TensorView::new(Dtype::U8, vec![folder.len()], folder)?,
        ];
        if !times.is_empty() {
            tensors.push(TensorView::new(Dtype::F64, vec![rows, 2], times)?);
        }
        Ok(TENSORS.into_iter().zip(tensors).collect())
    }
}

impl Videos {
    /// Yields each row with its file, in the order of the paths.
    pub fn rows(&self) -> impl Iterator<Item = (&PathBuf, &Row)> {
        self.files.iter().flat_map(|(path, (_, rows))| rows.iter().map(move |row| (path, row)))
    }

    pub fn columns(&self) -> Columns<Vec<u8>> {
        let [mut values, mut stamps, mut paths, mut times]: [Vec<u8>; 4] = Default::default();
        let has_times = self.rows().any(|(_, row)| row.times.is_some());
        for (path, (stamp, rows)) in &self.files {
            for row in rows {
                paths.extend(path.as_os_str().as_bytes().iter().chain(&[0]));
                stamps.extend(stamp.iter().flat_map(|number| number.to_le_bytes()));
                values.extend(row.embedding.iter().flat_map(|value| value.to_le_bytes()));
                if has_times {
                    times.extend(
                        row.times.unwrap_or([f64::NAN; 2]).map(f64::to_le_bytes).as_flattened(),
                    );
                }
            }
        }
        Columns([values, stamps, paths, self.folder.as_os_str().as_bytes().to_vec(), times])
    }
}
