//! Reads the published shards, which are folders of `.npy` files that hold pairs as WordPiece strings.

use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use baton_data::{Error, Result, storage};
use npyz::NpyFile;

use super::{Pair, WordPieces};

pub const TOKENS: &str = "data.npy";
const NEEDED: [&str; 4] = [TOKENS, "instance_offsets.npy", "tokens_split.npy", "is_next.npy"];
const SEPARATOR: u8 = 0x1f;

pub struct Arrays {
    folder: PathBuf,
    data: Vec<u8>,
    /// These say where each pair starts in `data`, and then where the last ends.
    offsets: Vec<usize>,
    /// These count the tokens in each pair's first segment.
    splits: Vec<usize>,
    /// These come from `is_next.npy`. Despite that name, 0 is a true continuation.
    is_random: Vec<usize>,
    /// A shard without separators has these. The first list has the offsets between the tokens of
    /// each pair, and the second says where each pair's offsets start in the first.
    token_offsets: Option<[Vec<usize>; 2]>,
}

/// Returns the shards that these sorted files make up, and checks that each has all that it needs.
pub fn folders(files: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let arrays = files.iter().filter(|file| file.extension().is_some_and(|end| end == "npy"));
    let mut folders: Vec<_> = arrays.filter_map(|file| Some(file.parent()?.to_owned())).collect();
    folders.sort();
    folders.dedup();
    let present: std::collections::HashSet<_> = files.iter().collect();
    for folder in &folders {
        if let Some(absent) = NEEDED.iter().find(|name| !present.contains(&folder.join(name))) {
            let fault = format!("this shard has no {absent}; it needs {}", NEEDED.join(", "));
            return Err(Error::in_file(folder, fault));
        }
    }
    Ok(folders)
}

impl Arrays {
    pub fn read(folder: &Path) -> Result<Self> {
        let numbers = |name| read(&folder.join(name), whole_numbers);
        let unseparated = ["token_offsets.npy", "instance_token_offsets.npy"];
        let has_offsets = storage::exists(&folder.join(unseparated[0]));
        let arrays = Self {
            folder: folder.to_owned(),
            data: read(&folder.join(TOKENS), NpyFile::into_vec)?,
            offsets: numbers(NEEDED[1])?,
            splits: numbers(NEEDED[2])?,
            is_random: numbers(NEEDED[3])?,
            token_offsets: match has_offsets.map_err(|error| Error::in_file(folder, error))? {
                true => Some([numbers(unseparated[0])?, numbers(unseparated[1])?]),
                false => None,
            },
        };
        let [offsets, splits, labels] =
            [&arrays.offsets, &arrays.splits, &arrays.is_random].map(Vec::len);
        if splits == 0 || [offsets, labels] != [splits + 1, splits] {
            let problem = format!(
                "a shard of n pairs, with n from 1, has n + 1 offsets, n splits and n labels, and this \
                 has {offsets}, {splits} and {labels}; make it again"
            );
            return Err(Error::in_file(folder, problem));
        }
        Ok(arrays)
    }

    pub fn len(&self) -> usize {
        self.splits.len()
    }

    pub fn pair(&self, index: usize, pieces: &WordPieces) -> Result<Pair> {
        let fault =
            |what: &str| Error::in_file(&self.folder, format!("pair {index} (from 0) {what}"));
        let tokens = self.tokens(index).filter(|tokens| self.splits[index] <= tokens.len());
        let tokens =
            tokens.ok_or_else(|| fault("has offsets outside its data; make the shard again"))?;
        let id = |token: &[u8]| {
            str::from_utf8(token).ok().and_then(|token| pieces.id(token)).ok_or_else(|| {
                let token = String::from_utf8_lossy(&token[..token.len().min(40)]);
                fault(&format!("has the token {token:?}, which the vocabulary lacks; give the one that made the shard"))
            })
        };
        let mut first = tokens.into_iter().map(id).collect::<Result<Vec<_>>>()?;
        let second = first.split_off(self.splits[index]);
        Ok(Pair { segments: [first, second], is_random: self.is_random[index] != 0 })
    }

    fn tokens(&self, index: usize) -> Option<Vec<&[u8]>> {
        let bytes = self.data.get(self.offsets[index]..self.offsets[index + 1])?;
        let Some([cuts, of_pairs]) = &self.token_offsets else {
            return Some(bytes.split(|&byte| byte == SEPARATOR).collect());
        };
        let cuts = cuts.get(*of_pairs.get(index)?..*of_pairs.get(index + 1)?)?;
        let bounds = [&[0], cuts, &[bytes.len()]].concat();
        bounds.windows(2).map(|ends| bytes.get(ends[0]..ends[1])).collect()
    }
}

type Array = NpyFile<BufReader<storage::Reader>>;

fn read<T>(path: &Path, values: fn(Array) -> io::Result<T>) -> Result<T> {
    let open = || NpyFile::new(BufReader::with_capacity(1 << 20, storage::open(path)?));
    open()
        .and_then(values)
        .map_err(|error| Error::in_file(path, format!("cannot read the array: {error}")))
}

/// Reads an array of any integer type, or of booleans.
fn whole_numbers(mut array: Array) -> io::Result<Vec<usize>> {
    macro_rules! try_types {
        ($($type:ty),*) => {$(
            array = match array.try_data::<$type>() {
                Ok(values) => {
                    let negative = |_| io::Error::other("it has a negative number");
                    return values.map(|value| usize::try_from(i128::from(value?)).map_err(negative)).collect();
                }
                Err(array) => array,
            };
        )*};
    }
    try_types!(i64, u64, i32, u32, i16, u16, i8, u8, bool);
    let given = array.dtype().descr();
    Err(io::Error::other(format!("its type is {given}, and must be an integer one")))
}
