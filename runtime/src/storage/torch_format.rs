//! Finds the tensors in a file that `torch.save` wrote.
//!
//! Since PyTorch 1.6 that is a zip archive of `NAME/data.pkl` and one `NAME/data/KEY` per storage.
//! Before, it was five pickles and then each storage after its number of elements.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufReader, Read, Seek};

use baton_pickle::{Id, Pickle, Value};
use tch::Kind;
use zip::{CompressionMethod, ZipArchive};

use super::single_file::{Entry, Fault};

const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
const OLD_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// Trainers keep the weights under these keys, if they saved more than those. The last is DeepSpeed's.
const NESTS: [&str; 4] = ["state_dict", "model_state_dict", "model", "module"];
const MAX_DIMENSIONS: usize = 16;
/// A stride of zero lets a few bytes stand for any number of elements.
const MAX_REPEATED_ELEMENTS: u64 = 1 << 24;

/// Says where a storage's bytes are in the file.
struct Extent {
    start: u64,
    length: u64,
    checksum: Option<u32>,
}

type Storages = HashMap<String, Extent>;

pub fn is_torch(first_bytes: &[u8]) -> bool {
    first_bytes.starts_with(ZIP_MAGIC)
        || first_bytes.windows(OLD_MAGIC.len()).any(|bytes| bytes == OLD_MAGIC)
}

/// Returns the tensors of the file's state dict. The optimizer's state and all else are passed over.
pub fn entries(file: &File, first_bytes: &[u8]) -> Result<BTreeMap<String, Entry>, Fault> {
    let form = if first_bytes.starts_with(ZIP_MAGIC) { zip_form } else { old_form };
    let (pickle, storages) = form(file)?;
    let nested = |nest: &&str| {
        let (_, id) = pickle.entries(pickle.root).find(|(key, _)| key == nest)?;
        pickle.entries(id).next().map(|_| id)
    };
    let mut entries = BTreeMap::new();
    for (name, id) in pickle.entries(NESTS.iter().find_map(nested).unwrap_or(pickle.root)) {
        let Some(arguments) = tensor_arguments(&pickle, id) else { continue };
        let entry = entry(&pickle, arguments, &storages);
        let entry = entry.ok_or_else(|| format!("damaged: `{name}` does not match its data"))?;
        if entries.insert(name.to_owned(), entry).is_some() {
            return Err(format!("damaged: it has `{name}` twice").into());
        }
    }
    if entries.is_empty() {
        return Err("it holds no state dict. Save `model.state_dict()`, alone or under the key \
                    `state_dict`"
            .into());
    }
    Ok(entries)
}

fn zip_form(file: &File) -> Result<(Pickle, Storages), Fault> {
    let cut = |error| format!("not a whole PyTorch file; it is cut short or damaged ({error})");
    let length = file.metadata()?.len();
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(cut)?;
    let folder = archive.file_names().filter_map(|name| name.strip_suffix("/data.pkl")).min();
    let folder = folder.ok_or("it is a zip archive, but not PyTorch's. Unpack it first")?;
    let (folder, mut storages) = (format!("{folder}/"), Storages::new());
    for index in 0..archive.len() {
        let mut member = archive.by_index_raw(index).map_err(cut)?;
        let Some(name) = member.name().strip_prefix(&folder) else { continue };
        if let Some(key) = name.strip_prefix("data/") {
            if member.compression() != CompressionMethod::Stored {
                return Err("its tensors were compressed after `torch.save` wrote them. \
                            Load it in PyTorch and save it again"
                    .into());
            }
            // PyTorch can be told to write no checksums.
            let checksum = Some(member.crc32()).filter(|&checksum| checksum != 0);
            let (start, size) = (member.data_start(), member.size());
            if start.saturating_add(size) <= length {
                storages.insert(key.to_owned(), Extent { start, length: size, checksum });
            }
        } else if name == "byteorder" {
            let mut order = [0; 3];
            if member.read_exact(&mut order).is_ok() && &order == b"big" {
                return Err("it is big-endian, which Baton does not read".into());
            }
        }
    }
    let member = archive.by_name(&format!("{folder}data.pkl")).map_err(cut)?;
    Ok((Pickle::read(BufReader::new(member))?, storages))
}

fn old_form(file: &File) -> Result<(Pickle, Storages), Fault> {
    let (length, mut input) = (file.metadata()?.len(), BufReader::new(file));
    input.rewind()?;
    for _preamble in ["magic number", "version", "machine"] {
        Pickle::read(&mut input)?;
    }
    let (pickle, order) = (Pickle::read(&mut input)?, Pickle::read(&mut input)?);
    let sizes: HashMap<_, _> = (pickle.ids().filter_map(|id| storage(&pickle, id)))
        .map(|storage| (storage.key, storage.bytes))
        .collect();
    let (mut end, mut storages) = (input.stream_position()?, Storages::new());
    for &key in order.sequence(order.root).unwrap_or_default() {
        let size = order.text(key).and_then(|key| sizes.get_key_value(key));
        let (&key, &size) = size.ok_or("it has a kind of tensor that Baton does not read")?;
        let start = end + 8;
        end = start.saturating_add(size);
        if end > length {
            return Err("not a whole PyTorch file; it is cut short".into());
        }
        storages.insert(key.to_owned(), Extent { start, length: size, checksum: None });
    }
    Ok((pickle, storages))
}

/// Returns the storage, offset, shape and strides, if the value is a tensor or a parameter.
fn tensor_arguments(pickle: &Pickle, id: Id) -> Option<[Id; 4]> {
    let (function, arguments) = match pickle.call(id)? {
        ("_rebuild_parameter" | "_rebuild_parameter_with_state", [data, ..]) => {
            pickle.call(*data)?
        }
        ("_rebuild_from_type_v2", [function, _, arguments, ..]) => {
            (pickle.global(*function)?, pickle.sequence(*arguments)?)
        }
        call => call,
    };
    let known = matches!(function, "_rebuild_tensor" | "_rebuild_tensor_v2");
    arguments.first_chunk().copied().filter(|_| known)
}

struct Storage<'a> {
    key: &'a str,
    kind: Kind,
    bytes: u64,
}

/// Reads a storage's persistent id. The device that it was on does not matter.
fn storage(pickle: &Pickle, id: Id) -> Option<Storage<'_>> {
    let &Value::Persistent(id) = pickle.value(id) else { return None };
    let [_, class, key, _device, elements, view @ ..] = pickle.sequence(id)? else { return None };
    // Only PyTorch 0.3 and older made storages that are parts of others.
    if view.first().is_some_and(|&view| !matches!(pickle.value(view), Value::None)) {
        return None;
    }
    let kind = match pickle.global(*class)?.strip_suffix("Storage")? {
        "Double" => Kind::Double,
        "Float" => Kind::Float,
        "Half" => Kind::Half,
        "BFloat16" => Kind::BFloat16,
        "Long" => Kind::Int64,
        "Int" => Kind::Int,
        "Short" => Kind::Int16,
        "Char" => Kind::Int8,
        "Byte" => Kind::Uint8,
        "Bool" => Kind::Bool,
        "ComplexFloat" => Kind::ComplexFloat,
        "ComplexDouble" => Kind::ComplexDouble,
        _ => return None,
    };
    let bytes = count(pickle, *elements)?.checked_mul(kind.elt_size_in_bytes() as u64)?;
    Some(Storage { key: pickle.text(*key).filter(|key| key.len() <= 64)?, kind, bytes })
}

fn count(pickle: &Pickle, id: Id) -> Option<u64> {
    pickle.integer(id)?.try_into().ok()
}

/// Locates a tensor in the file. It returns `None` unless every element lies inside its storage.
fn entry(pickle: &Pickle, arguments: [Id; 4], storages: &Storages) -> Option<Entry> {
    let [stored, offset, shape, strides] = arguments;
    let counts = |id| -> Option<Vec<u64>> {
        let items = pickle.sequence(id).filter(|items| items.len() <= MAX_DIMENSIONS)?;
        items.iter().map(|&item| count(pickle, item)).collect()
    };
    let (Storage { key, kind, .. }, shape) = (storage(pickle, stored)?, counts(shape)?);
    let strides = counts(strides).filter(|strides| strides.len() == shape.len())?;
    let (mut elements, mut spanned) = (1_u64, 1_u64);
    for (&size, &stride) in shape.iter().zip(&strides) {
        elements = elements.checked_mul(size.max(1))?;
        spanned = spanned.checked_add(size.saturating_sub(1).checked_mul(stride)?)?;
    }
    if elements > spanned.max(MAX_REPEATED_ELEMENTS) {
        return None;
    }
    let (extent, width) = (storages.get(key)?, kind.elt_size_in_bytes() as u64);
    let (skipped, length) = match shape.contains(&0) {
        true => (0, 0),
        false => (count(pickle, offset)?.checked_mul(width)?, spanned.checked_mul(width)?),
    };
    let signed = |counts: Vec<u64>| counts.into_iter().map(|count| count as i64).collect();
    (skipped.checked_add(length)? <= extent.length).then(|| Entry {
        kind: Ok(kind),
        shape: signed(shape),
        strides: Some(signed(strides)),
        start: extent.start + skipped,
        length,
        checksum: extent.checksum.filter(|_| length == extent.length),
    })
}
