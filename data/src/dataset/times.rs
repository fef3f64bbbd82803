//! Reads a time as people write one in a table.

use std::time::Duration;

const FORMS: &str = "write seconds, as 75.5, or h:mm:ss.s, as 0:01:15.5";
/// This is over 100 days.
const MAX_SECONDS: f64 = 1e7;

/// Parses seconds, `m:ss` or `h:mm:ss`, to the microsecond. An empty cell gives `None`. The error says
/// how to mend it.
pub(super) fn parse(cell: &str) -> Result<Option<Duration>, &'static str> {
    if cell.is_empty() {
        return Ok(None);
    }
    // pandas writes a `Timedelta` with its days.
    let cell = cell.strip_prefix("0 days ").unwrap_or(cell).trim_end_matches(['s', 'S']).trim_end();
    let has_thousands = |(whole, rest): (&str, &str)| rest.len() == 3 && !whole.starts_with('0');
    if !cell.contains(':') && cell.split_once(',').is_some_and(has_thousands) {
        return Err(
            "its comma may set off thousands or decimals, so write it with a point or none",
        );
    }
    let cell = cell.replace(',', ".");
    let parts = Vec::from_iter(cell.split(':'));
    let mut seconds = 0.0;
    for (place, part) in parts.iter().enumerate() {
        let number: f64 = part.parse().map_err(|_| FORMS)?;
        let is_whole_enough = place + 1 == parts.len() || number.fract() == 0.0;
        if part.starts_with('-') || place > 2 || !is_whole_enough || place > 0 && number >= 60.0 {
            return Err(FORMS);
        }
        seconds = 60.0 * seconds + number;
    }
    match seconds {
        0.0..=MAX_SECONDS => Ok(Some(Duration::from_micros((seconds * 1e6).round() as u64))),
        _ => Err(FORMS),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_time_gives_it_and_an_ambiguous_one_is_refused() {
        for cell in [
            "75.5",
            "75,5",
            "75.50 s",
            "7.55e1",
            "1:15.5",
            "0:01:15.500",
            "00:01:15,500",
            "0 days 00:01:15.500000",
        ] {
            assert_eq!(parse(cell), Ok(Some(Duration::from_millis(75_500))), "{cell}");
        }
        assert_eq!(parse("90:00"), parse("1:30:00"));
        for cell in [
            "1,500",
            "-1",
            "-0:05",
            "1:75",
            "1.5:00",
            "0:0:1:0",
            "12:00:05 AM",
            "NaN",
            "inf",
            "1e9",
            "s",
        ] {
            assert!(parse(cell).is_err(), "{cell}");
        }
    }
}
