//! Finds a pair of NumPy arrays in a pickle.

use baton_pickle::{Id, Pickle, Value};

const NOT_A_PAIR: &str =
    "it must hold a pair of tokens (or a caption) and a NumPy array of latents";
const DAMAGED: &str = "its pickle is damaged or cut short";

type Result<T> = std::result::Result<T, String>;

pub(super) struct Array {
    pub shape: Vec<usize>,
    /// The values are in row-major order.
    pub values: Vec<f64>,
}

impl Array {
    /// Reads little-endian bytes of the dtype that NumPy calls `code`.
    pub fn new(code: &str, shape: Vec<usize>, bytes: &[u8]) -> Result<Self> {
        fn all<const N: usize>(bytes: &[u8], one: fn([u8; N]) -> f64) -> Vec<f64> {
            bytes.as_chunks().0.iter().copied().map(one).collect()
        }
        let values = match code {
            "u1" => all(bytes, |[byte]| byte.into()),
            "u2" => all(bytes, |bytes| u16::from_le_bytes(bytes).into()),
            "u4" => all(bytes, |bytes| u32::from_le_bytes(bytes).into()),
            "i2" => all(bytes, |bytes| i16::from_le_bytes(bytes).into()),
            "i4" => all(bytes, |bytes| i32::from_le_bytes(bytes).into()),
            "i8" => all(bytes, |bytes| i64::from_le_bytes(bytes) as f64),
            "f4" => all(bytes, |bytes| f32::from_le_bytes(bytes).into()),
            "f8" => all(bytes, f64::from_le_bytes),
            _ => return Err(format!("an array has the dtype {code:.20}; use int32 and float32")),
        };
        let count = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size));
        (count == Some(values.len())).then_some(Self { shape, values }).ok_or(DAMAGED.into())
    }

    fn row(values: Vec<f64>) -> Self {
        Self { shape: vec![values.len()], values }
    }
}

/// Reads a pickled pair of arrays. The first may also be a list of numbers, or text, which gives its
/// bytes.
pub(super) fn pair(bytes: &[u8]) -> Result<[Array; 2]> {
    if !matches!(bytes, [0x80, 3..=5, ..]) {
        return Err("it is no pickle of protocol 3 to 5, as Python 3 writes by default".to_owned());
    }
    let pickle = Pickle::read(bytes).map_err(|error| error.to_string())?;
    let Some(&[tokens, latents]) = pickle.sequence(pickle.root) else {
        return Err(NOT_A_PAIR.into());
    };
    let tokens = match pickle.value(tokens) {
        Value::Text(text) => Array::row(super::tokens(text).into_iter().map(f64::from).collect()),
        Value::Sequence(_) => {
            let numbers = numbers(&pickle, tokens).ok_or(NOT_A_PAIR)?;
            Array::row(numbers.into_iter().map(|number| number as f64).collect())
        }
        _ => array(&pickle, tokens).ok_or(NOT_A_PAIR)??,
    };
    Ok([tokens, array(&pickle, latents).ok_or(NOT_A_PAIR)??])
}

/// Reads a NumPy array, or returns `None` for any other value.
fn array(pickle: &Pickle, id: Id) -> Option<Result<Array>> {
    let with_state = |id| {
        let &Value::Call(_, state) = pickle.value(id) else { return None };
        Some((pickle.call(id)?, state.and_then(|state| pickle.sequence(state)).unwrap_or_default()))
    };
    let (shape, dtype, bytes, is_transposed) = match with_state(id)? {
        (("_reconstruct", _), &[_, shape, dtype, fortran, bytes]) => {
            (shape, dtype, bytes, pickle.integer(fortran) == Some(1))
        }
        (("_frombuffer", &[bytes, dtype, shape, order]), _) => {
            (shape, dtype, bytes, pickle.text(order)? == "F")
        }
        _ => return None,
    };
    let (("dtype", &[code, ..]), &[_, byte_order, ..]) = with_state(dtype)? else { return None };
    let code = pickle.text(byte_order)?.replace(['<', '|'], "") + pickle.text(code)?;
    let sizes = numbers(pickle, shape)?.into_iter().map(|size| usize::try_from(size).ok());
    let bytes = if let Value::Bytes(bytes) = pickle.value(bytes) { &bytes[..] } else { &[] };
    let array = Array::new(&code, sizes.collect::<Option<_>>()?, bytes);
    Some(array.map(|array| if is_transposed { from_fortran_order(array) } else { array }))
}

fn numbers(pickle: &Pickle, id: Id) -> Option<Vec<i64>> {
    pickle.sequence(id)?.iter().map(|&item| pickle.integer(item)).collect()
}

/// Reorders column-major values into row-major order.
fn from_fortran_order(Array { shape, values }: Array) -> Array {
    let stored_at = |index: usize| {
        let step =
            |(rest, place): (usize, usize), size: &usize| (rest / size, place * size + rest % size);
        shape.iter().rfold((index, 0), step).1
    };
    let values = (0..values.len()).map(|index| values[stored_at(index)]).collect();
    Array { shape, values }
}
