//! Reads a config's objects key by key, and collects every fault instead of stopping at the first.
//!
//! A getter that finds a fault notes it and returns `None`, so reading goes on with a default.
//! Nothing read is used unless there were no faults.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use baton_runtime::LossScaling;
use serde_json::{Map, Value, json};

/// This range is above zero, for the keys where zero makes no sense.
pub const POSITIVE: RangeInclusive<f64> = f64::MIN_POSITIVE..=f64::MAX;
/// This range starts at zero.
pub const NOT_NEGATIVE: RangeInclusive<f64> = 0.0..=f64::MAX;
/// This range starts at 0 and ends just below 1.
pub const BELOW_ONE: RangeInclusive<f64> = 0.0..=1.0 - f64::EPSILON;
/// This range is above 0 and at most 1.
pub const SHARE: RangeInclusive<f64> = f64::MIN_POSITIVE..=1.0;

#[doc(hidden)]
#[derive(Default)]
pub struct Notes {
    pub faults: Vec<String>,
    /// These keys are accepted and do nothing.
    pub without_effect: Vec<String>,
    /// If set, it gathers each key that is asked for, by its path, with what a JSON Schema can say of it.
    pub known: Option<Vec<(String, Value)>>,
}

/// In a path, this stands for a key that the user names.
pub const ANY_KEY: &str = "*";

/// A section is one object of the config. When it is dropped, each key that nothing asked for is a fault.
pub struct Section<'a> {
    path: String,
    map: Option<&'a Map<String, Value>>,
    asked: RefCell<BTreeSet<&'a str>>,
    notes: &'a RefCell<Notes>,
}

impl<'a> Section<'a> {
    #[doc(hidden)]
    pub fn root(document: &'a Value, notes: &'a RefCell<Notes>) -> Self {
        Self { path: String::new(), map: document.as_object(), asked: RefCell::default(), notes }
    }

    /// Opens the object under `key`. An absent object reads as an empty one.
    pub fn section(&self, key: &'a str) -> Self {
        let map = self.parsed(key, "an object", Value::as_object);
        self.describe(key, || json!({"type": ["object"], "description": null}));
        Self { path: self.path_of(key), map, asked: RefCell::default(), notes: self.notes }
    }

    /// Opens each object of the list under `key`. Anything else reads as [`Self::section`] does, so
    /// there is at least one.
    pub fn section_or_list(&self, key: &'a str) -> Vec<Self> {
        let list = self.value(key).and_then(Value::as_array);
        let objects =
            list.and_then(|list| list.iter().map(Value::as_object).collect::<Option<Vec<_>>>());
        let Some(objects) = objects.filter(|objects| !objects.is_empty()) else {
            let section = self.section(key);
            self.describe(key, || json!({"type": ["object", "array"]}));
            return vec![section];
        };
        let entry = |(number, map)| {
            let path = format!("{}.{number}", self.path_of(key));
            Self { path, map: Some(map), asked: RefCell::default(), notes: self.notes }
        };
        objects.into_iter().enumerate().map(entry).collect()
    }

    /// Tells whether the config has this object.
    pub fn is_present(&self) -> bool {
        self.map.is_some()
    }

    /// Lists the object's keys, without counting them as read.
    pub fn keys(&self) -> Vec<&'a str> {
        self.map.into_iter().flat_map(Map::keys).map(String::as_str).collect()
    }

    /// Returns a key's JSON, and counts the key as read. `null` counts as absent.
    pub fn value(&self, key: &'a str) -> Option<&'a Value> {
        self.describe(key, || json!({}));
        self.asked.borrow_mut().insert(key);
        self.map?.get(key).filter(|value| !value.is_null())
    }

    /// Notes a fault for each of these keys that is absent.
    pub fn require(&self, keys: &[&'a str]) {
        for key in keys.iter().filter(|key| self.value(key).is_none()) {
            self.fault(key, "is missing");
        }
    }

    /// Lists the keys of an object in which the user chooses them.
    pub fn names(&self) -> Vec<&'a str> {
        self.describe(ANY_KEY, || json!({}));
        self.keys()
    }

    pub(super) fn describe(&self, key: &str, facts: impl FnOnce() -> Value) {
        if let Some(known) = &mut self.notes.borrow_mut().known {
            known.push((self.path_of(key), facts()));
        }
    }

    /// Accepts these keys, and has a run say that they do nothing.
    pub fn without_effect(&self, keys: &[&'a str]) {
        for key in keys.iter().filter(|key| self.value(key).is_some()) {
            self.notes.borrow_mut().without_effect.push(self.path_of(key));
        }
    }

    /// Notes a fault. `what` goes on from the key's name, as in "must be even".
    pub fn fault(&self, key: &str, what: impl AsRef<str>) {
        self.notes.borrow_mut().faults.push(format!("`{}` {}", self.path_of(key), what.as_ref()));
    }

    /// Returns a key's dotted path from the top of the config.
    pub fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }

    /// Reads a key with `parse`. Where that gives `None`, the fault says that the key must be `expected`.
    pub fn parsed<T>(
        &self,
        key: &'a str,
        expected: &str,
        parse: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Option<T> {
        self.describe(key, || json!({"description": format!("Must be {expected}.")}));
        let value = self.value(key)?;
        let parsed = parse(value);
        if parsed.is_none() {
            let given: String = value.to_string().chars().take(80).collect();
            self.fault(key, format!("must be {expected}, not {given}"));
        }
        parsed
    }

    /// Reads `true` or `false`.
    pub fn flag(&self, key: &'a str) -> Option<bool> {
        self.describe(key, || json!({"type": ["boolean"]}));
        self.parsed(key, "true or false", Value::as_bool)
    }

    /// Reads text. A number counts as its digits.
    pub fn text(&self, key: &'a str) -> Option<String> {
        self.describe(key, || json!({"type": ["string", "number"]}));
        self.parsed(key, "text", as_text)
    }

    /// Reads a whole number.
    pub fn count(&self, key: &'a str, range: RangeInclusive<usize>) -> Option<usize> {
        let expected = match *range.end() {
            usize::MAX => format!("a whole number from {}", range.start()),
            most => format!("a whole number from {} to {most}", range.start()),
        };
        self.describe(key, || json!({"type": ["integer"], "minimum": range.start()}));
        self.parsed(key, &expected, |value| as_count(value).filter(|count| range.contains(count)))
    }

    /// Reads a number of updates or epochs.
    pub fn steps(&self, key: &'a str, least: usize) -> Option<u64> {
        self.count(key, least..=u32::MAX as usize).map(|count| count as u64)
    }

    /// Reads one of a model's dimensions, from 1 to `most`.
    pub fn size(&self, key: &'a str, most: usize) -> Option<i64> {
        self.count(key, 1..=most).map(|size| size as i64)
    }

    /// Reads a number that f32 can hold.
    pub fn number(&self, key: &'a str, range: RangeInclusive<f64>) -> Option<f64> {
        let (least, most) = (range.start(), range.end());
        self.describe(key, || json!({"type": ["number"], "minimum": least, "maximum": most}));
        let expected = format!("a number{}", in_words(&range));
        let number = |value: &Value| value.as_f64().filter(|number| range.contains(number));
        self.parsed(key, &expected, number).filter(|&number| self.fits_f32(key, number))
    }

    /// Reads a list of `N` numbers.
    pub fn numbers<const N: usize>(
        &self,
        key: &'a str,
        range: RangeInclusive<f64>,
    ) -> Option<[f64; N]> {
        let number = |value: &Value| value.as_f64().filter(|number| range.contains(number));
        self.describe(key, || json!({"type": ["array"], "items": {"type": "number"}, "minItems": N, "maxItems": N}));
        let expected = format!("a list of {N} numbers{}", in_words(&range));
        let numbers: [f64; N] =
            self.parsed(key, &expected, |value| as_list(value, number)?.try_into().ok())?;
        numbers.iter().all(|&number| self.fits_f32(key, number)).then_some(numbers)
    }

    /// Notes a fault unless the number fits f32, in which training would turn it into zero or infinity.
    fn fits_f32(&self, key: &str, number: f64) -> bool {
        let fits = number == 0.0 || (number as f32).is_normal();
        if !fits {
            self.fault(key, format!("has {number:e}, and the limits are 1.2e-38 and 3.4e38"));
        }
        fits
    }

    /// Reads one of the named options, in any letter case.
    pub fn choice<T: Copy>(&self, key: &'a str, options: &[(&str, T)]) -> Option<T> {
        // The schema gets examples and no `enum`, which would refuse another letter case.
        self.describe(key, || json!({"type": ["string", "number"], "examples": Value::from_iter(options.iter().map(|option| option.0))}));
        let names: Vec<_> = options.iter().map(|(name, _)| format!("\"{name}\"")).collect();
        let expected =
            if names.len() == 1 { names.concat() } else { format!("one of {}", names.join(", ")) };
        self.parsed(key, &expected, |value| as_choice(value, options))
    }

    /// Reads one of the named options, or what `counted` makes of a whole number from `least`.
    pub fn choice_or_count<T: Copy>(
        &self,
        key: &'a str,
        options: &[(&str, T)],
        least: usize,
        counted: impl FnOnce(usize) -> Option<T>,
    ) -> Option<T> {
        let names = || options.iter().map(|option| option.0);
        self.describe(key, || json!({"type": ["string", "integer"], "minimum": least, "examples": Value::from_iter(names())}));
        let quoted: String = names().map(|name| format!("\"{name}\", ")).collect();
        self.parsed(key, &format!("{quoted}or a whole number from {least}"), |value| {
            let count = as_count(value).filter(|&count| count >= least);
            count.and_then(counted).or_else(|| as_choice(value, options))
        })
    }

    /// Reads text in which `~` and environment variables are expanded. Empty text counts as absent.
    pub fn expanded(&self, key: &'a str) -> Option<String> {
        let text = self.text(key).filter(|text| !text.is_empty())?;
        match shellexpand::full(&text) {
            Ok(expanded) if text.starts_with('~') && expanded.starts_with('~') => {
                let fix = "Write the whole path, or start it with ./ if that is the folder's name";
                self.fault(key, format!("is {text}, but only your own ~/ is expanded. {fix}"));
                None
            }
            Ok(expanded) => Some(expanded.into_owned()),
            Err(error) => {
                let (name, fix) = (error.var_name, "Write $$ for a dollar sign");
                self.fault(key, format!("uses ${name}, which is not set. {fix}"));
                None
            }
        }
    }

    /// Reads a fixed loss scale, or the name of a method that adapts it.
    pub fn loss_scaling(&self, key: &'a str) -> Option<LossScaling> {
        use LossScaling::*;
        let methods = [("Backoff", Backoff), ("LogMax", LogMax), ("dynamic", Dynamic)];
        let expected = "a number above 0, \"Backoff\", \"LogMax\" or \"dynamic\"";
        self.parsed(key, expected, |value| match value.as_f64() {
            Some(scale) => (scale > 0.0).then_some(Static(scale)),
            None => as_choice(value, &methods),
        })
    }

    /// Reads a path, which is expanded as [`Self::expanded`] says.
    pub fn path(&self, key: &'a str) -> Option<PathBuf> {
        self.expanded(key).map(PathBuf::from)
    }
}

impl Drop for Section<'_> {
    fn drop(&mut self) {
        let asked = self.asked.take();
        for key in self.keys().into_iter().filter(|key| !asked.contains(key)) {
            let hint = nearest(key, &asked).map(|known| format!(" The nearest is `{known}`"));
            self.fault(key, format!("is not a known key.{}", hint.unwrap_or_default()));
        }
    }
}

/// Finds a known key that `key` may be a slip for: one that differs in up to half of its letters, or
/// that holds it as a word or is held by it.
fn nearest<'a>(key: &str, known: &BTreeSet<&'a str>) -> Option<&'a str> {
    let key = key.to_lowercase();
    let likeness = |known: &str| {
        let known = known.to_lowercase();
        let holds = |whole: &str, word: &str| whole.split('_').any(|part| part == word);
        let least = if holds(&key, &known) || holds(&known, &key) { 0.5 } else { 0.0 };
        strsim::normalized_damerau_levenshtein(&known, &key).max(least)
    };
    let near = known.iter().map(|&known| (likeness(known), known)).filter(|near| near.0 >= 0.5);
    near.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, known)| known)
}

/// Returns a value as text. A number counts as its digits, since `--set name=2024` and
/// `--set arch.precision=16.16` give one.
pub fn as_text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned).or_else(|| value.as_number().map(ToString::to_string))
}

/// Returns a value as a whole number, which `1e5` and `8.0` are too.
pub fn as_count(value: &Value) -> Option<usize> {
    let whole =
        || value.as_f64().filter(|number| number.fract() == 0.0 && (0.0..9e15).contains(number));
    value.as_u64().map(|count| count as usize).or_else(|| whole().map(|number| number as usize))
}

#[doc(hidden)]
pub fn as_list<T>(value: &Value, entry: impl FnMut(&Value) -> Option<T>) -> Option<Vec<T>> {
    value.as_array()?.iter().map(entry).collect()
}

#[doc(hidden)]
pub fn as_choice<T: Copy>(value: &Value, options: &[(&str, T)]) -> Option<T> {
    let text = as_text(value)?;
    let chosen = options.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    chosen.map(|&(_, option)| option)
}

fn in_words(range: &RangeInclusive<f64>) -> &'static str {
    match range.clone() {
        range if range == POSITIVE => " above 0",
        range if range == NOT_NEGATIVE => " from 0",
        range if range == BELOW_ONE => " from 0 and below 1",
        range if range == (0.0..=1.0) => " from 0 to 1",
        range if range == SHARE => " above 0 and at most 1",
        _ => "",
    }
}
