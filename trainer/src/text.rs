//! Formats numbers, tables and names for people to read.

use std::fmt::Display;

use serde_json::Value;
use tch::Kind;

/// Aligns the first `numeric` columns to the right, and the others to the left.
pub fn table(rows: &[Vec<String>], numeric: usize) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cell = |(column, (cell, &width)): (usize, (&String, &usize))| match column < numeric {
            true => format!("{cell:>width$}"),
            false => format!("{cell:width$}"),
        };
        let cells: Vec<_> = row.iter().zip(&widths).enumerate().map(cell).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn seconds(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.1} ms", 1e3 * seconds) } else { format!("{seconds:.2} s") }
}

/// Formats a time in its two largest units. It is rounded first and split after, so 47.9 hours are
/// "2d 0h".
pub fn time_span(seconds: f64) -> String {
    let [seconds, minutes, hours] = [1.0, 60.0, 3600.0].map(|unit| (seconds / unit).round() as u64);
    match (seconds, minutes) {
        (..3600, _) => format!("{}m {}s", seconds / 60, seconds % 60),
        (_, ..1440) => format!("{}h {}m", minutes / 60, minutes % 60),
        _ => format!("{}d {}h", hours / 24, hours % 24),
    }
}

/// Formats `1234567` as `1,234,567`.
pub fn count(number: impl TryInto<u64>) -> String {
    indicatif::HumanCount(number.try_into().unwrap_or(0)).to_string()
}

/// Formats a number with its noun, as in `1 update` or `2,000 updates`.
pub fn counted(number: impl TryInto<u64>, noun: &str) -> String {
    let number = count(number);
    let ending = match noun {
        _ if number == "1" => "",
        _ if noun.ends_with("batch") => "es",
        _ => "s",
    };
    format!("{number} {noun}{ending}")
}

/// Puts text from files and their names on one line, with nothing that a terminal would act on.
pub fn printable(text: impl Display) -> String {
    let escaped = |letter: char| match letter.is_control() {
        true => letter.escape_default().to_string(),
        false => letter.to_string(),
    };
    text.to_string().chars().map(escaped).collect()
}

/// Escapes text like [`printable`], but keeps its line ends and tabs.
pub fn printable_lines(text: &str) -> String {
    let line = |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t");
    Vec::from_iter(text.split('\n').map(line)).join("\n")
}

/// Returns a command that a shell gives back as these words.
pub fn shell_line(words: &[&str]) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "/._-:".contains(letter);
    let quoted = |word: &&str| match !word.is_empty() && word.chars().all(is_plain) {
        true => word.to_string(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    words.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

/// Returns a command line that names this program as it was started, since it may not be on the PATH.
pub fn own_command(arguments: &[&str]) -> String {
    let program = std::env::args_os().next().unwrap_or("baton".into());
    shell_line(&[&[&*program.to_string_lossy()], arguments].concat())
}

/// Rounds a size up to whole KiB, or to whole MiB from 100 MiB on. It returns that, and its text for
/// `--device-memory`.
pub fn size_argument(bytes: u64) -> (u64, String) {
    let (unit, name) = if bytes >> 20 >= 100 { (1 << 20, "MiB") } else { (1 << 10, "KiB") };
    (bytes.next_multiple_of(unit), format!("{}{name}", bytes.div_ceil(unit)))
}

pub fn precision(compute: Kind, tf32: bool) -> &'static str {
    match compute {
        Kind::Half => "f16",
        Kind::BFloat16 => "bf16",
        _ if tf32 => "tf32",
        _ => "f32",
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// Formats a row for each group of metrics, under a row of names. Other names start another table.
pub fn metrics_table(metrics: &Value) -> String {
    let names = |figures| entries(figures).map(|(name, _)| name.clone());
    let table = |groups: &[(&String, &Value)]| {
        let heads = entries(groups[0].1).map(|(name, _)| name.clone());
        let mut rows = vec![[String::new()].into_iter().chain(heads).collect::<Vec<_>>()];
        for &(group, figures) in groups {
            let cells = entries(figures)
                .map(|(name, figure)| rounded(name, figure.as_f64().unwrap_or(f64::NAN)));
            rows.push([group.clone()].into_iter().chain(cells).collect());
        }
        self::table(&rows, usize::MAX)
    };
    let groups: Vec<_> = entries(metrics).collect();
    groups.chunk_by(|a, b| names(a.1).eq(names(b.1))).map(table).collect::<Vec<_>>().join("\n")
}

pub fn rounded(name: &str, figure: f64) -> String {
    let decimals = if name.contains("loss") { 4 } else { 1 };
    format!("{figure:.decimals$}")
}

pub(crate) fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_carries_into_the_larger_unit() {
        let hours = [47.892, 75.075, 23.995, 1.999, 0.9999, 0.4789];
        let words = ["2d 0h", "3d 3h", "1d 0h", "2h 0m", "1h 0m", "28m 44s"];
        assert_eq!(hours.map(|hours| time_span(3600.0 * hours)), words);
    }
}
