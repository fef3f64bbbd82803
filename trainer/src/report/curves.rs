//! Draws one figure of several runs, over the updates.

use std::ops::Range;

use anyhow::Result;
use maud::{Markup, html};
use plotters::prelude::*;

use super::canvas::{self, FAINT, INK, colour, lettering};
use crate::run_folder::Series;

const SIZE: (usize, usize) = (380, 220);
/// A longer series is drawn as the means of this many stretches, over a band of their extremes.
const MOST_POINTS: usize = 320;
const MOST_DOTS: usize = 40;
/// A scale may be logarithmic once the largest figure is over this many times the smallest.
const WIDE_RATIO: f64 = 50.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    FromZero,
    /// The scale fits the figures, and is logarithmic if they span a wide range.
    Fitted,
}

#[derive(Debug, PartialEq)]
struct Stretch {
    update: f64,
    least: f64,
    mean: f64,
    most: f64,
}

/// Draws a chart, unless there are no figures. A run's place in `of_runs` gives its colour.
pub fn chart(title: &str, scale: Scale, of_runs: &[Option<&Series>]) -> Result<Markup> {
    let points = || of_runs.iter().flatten().copied().flatten();
    let Some(figures) = extent(points().map(|point| point.1)) else { return Ok(html! {}) };
    let last_update = points().map(|point| point.0).fold(1.0, f64::max);
    let is_log =
        scale == Scale::Fitted && figures.start > 0.0 && figures.end > WIDE_RATIO * figures.start;
    let place = |figure: f64| if is_log { figure.log10() } else { figure };
    let floor =
        if scale == Scale::FromZero { figures.start.min(0.0) } else { place(figures.start) };
    let ceiling = place(figures.end);
    // The axis is never so narrow that all labels read alike.
    let margin = f64::max((ceiling - floor) / 20.0, ceiling.abs() / 500.0);
    let margin = if margin > 1e-30 { margin } else { 0.5 };
    let heights = floor - if floor == 0.0 { 0.0 } else { margin }..ceiling + margin;

    let drawing = canvas::draw(title, SIZE, |canvas| {
        let mut chart = ChartBuilder::on(canvas)
            .margin(6)
            .margin_right(18)
            .x_label_area_size(22)
            .y_label_area_size(56)
            .build_cartesian_2d(0.0..last_update, heights)?;
        chart
            .configure_mesh()
            .x_labels(5.min(last_update as usize + 1))
            .y_labels(6)
            .max_light_lines(0)
            .bold_line_style(FAINT)
            .axis_style(INK.mix(0.4))
            .label_style(lettering())
            .x_label_formatter(&|&update| short(update))
            .y_label_formatter(&|&height| {
                short(if is_log { three_digits(10_f64.powf(height)) } else { height })
            })
            .draw()?;
        for (run, series) in of_runs.iter().enumerate().filter_map(|(run, it)| Some((run, (*it)?)))
        {
            let stretches = stretches(series);
            let line = |figure: fn(&Stretch) -> f64| {
                stretches.iter().map(move |it| (it.update, place(figure(it))))
            };
            if series.len() > MOST_POINTS {
                let outline: Vec<_> = line(|it| it.most).chain(line(|it| it.least).rev()).collect();
                chart.draw_series([Polygon::new(outline, colour(run).mix(0.18))])?;
            }
            chart.draw_series(LineSeries::new(line(|it| it.mean), colour(run).stroke_width(2)))?;
            if series.len() <= MOST_DOTS {
                let dots = line(|it| it.mean).map(|at| Circle::new(at, 3, colour(run).filled()));
                chart.draw_series(dots)?;
            }
        }
        Ok(())
    })?;
    Ok(
        html! { figure { figcaption { (title) @if is_log { small { " logarithmic" } } } (drawing) } },
    )
}

fn stretches(series: &[(f64, f64)]) -> Vec<Stretch> {
    let stretch = |points: &[(f64, f64)]| {
        let (figures, count) = (points.iter().map(|point| point.1), points.len() as f64);
        let Range { start: least, end: most } = extent(figures.clone())?;
        let update = points.iter().map(|point| point.0).sum::<f64>() / count;
        Some(Stretch { update, least, mean: figures.sum::<f64>() / count, most })
    };
    series.chunks(series.len().div_ceil(MOST_POINTS).max(1)).filter_map(stretch).collect()
}

fn extent(figures: impl Iterator<Item = f64> + Clone) -> Option<Range<f64>> {
    Some(figures.clone().reduce(f64::min)?..figures.reduce(f64::max)?)
}

fn three_digits(number: f64) -> f64 {
    format!("{number:.2e}").parse().unwrap_or(number)
}

/// Formats a number for an axis, as in `0.25`, `20k` or `3e-5`.
pub fn short(number: f64) -> String {
    let trimmed = |digits: &str| digits.trim_end_matches('0').trim_end_matches('.').to_owned();
    match number.abs() {
        ..1e-30 => "0".to_owned(),
        1e-3..1e4 => trimmed(&format!("{number:.4}")),
        1e4..1e6 => trimmed(&format!("{:.2}", number / 1e3)) + "k",
        1e6..1e9 => trimmed(&format!("{:.2}", number / 1e6)) + "M",
        _ => {
            let text = format!("{number:.2e}");
            let (digits, power) = text.split_once('e').unwrap_or((&text, ""));
            format!("{}e{power}", trimmed(digits))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_spike_among_many_updates_stays_visible() {
        let series: Vec<_> =
            (0..64_000).map(|at| (f64::from(at), if at == 777 { 201.0 } else { 1.0 })).collect();
        let drawn = stretches(&series);
        assert_eq!(drawn.len(), MOST_POINTS);
        assert_eq!(drawn[3], Stretch { update: 699.5, least: 1.0, mean: 2.0, most: 201.0 });
    }

    #[test]
    fn axis_labels_are_short() {
        let labels = [0.0, 0.30000000000000004, 100.0, 20_000.0, 2.5e6, 3e-5, -1.25e10].map(short);
        assert_eq!(labels, ["0", "0.3", "100", "20k", "2.5M", "3e-5", "-1.25e10"]);
    }
}
