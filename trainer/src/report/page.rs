//! Lays out the page's sections. The templates escape all text that they are given.

use anyhow::Result;
use maud::{Markup, PreEscaped, html};

use super::canvas::{colour, key};
use super::curves::{Scale, chart};
use super::{PlanView, Run, devices, graph, trade};
use crate::run_folder::report_files::SplitView;
use crate::run_folder::{History, Score, Series};
use crate::text;
use crate::text::{count, rounded, time_span};
use crate::train::is_starved;

/// A page that starts with this is known to be Baton's, and may be replaced.
pub const OPENING: &str = "<!DOCTYPE html>\n<!-- Written by Baton -->\n";
const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'";
/// The page shows this many figures of each validation group. The others are folded away.
const MAIN_SCORES: usize = 3;

pub fn of_runs(runs: &[Run]) -> Result<String> {
    let mut scores: Vec<&Score> = Vec::new();
    for score in runs.iter().flat_map(|run| &run.history.scores) {
        if !scores.iter().any(|known| (&known.group, &known.name) == (&score.group, &score.name)) {
            scores.push(score);
        }
    }
    let of_training = |title, scale, series: fn(&History) -> &Series| {
        chart(title, scale, &Vec::from_iter(runs.iter().map(|run| Some(series(&run.history)))))
    };
    let of_validation = |Score { group, name, .. }: &Score| {
        let is_loss = name.contains("loss") || name == "perplexity";
        let scale = if is_loss { Scale::Fitted } else { Scale::FromZero };
        let series = Vec::from_iter(runs.iter().map(|run| run.history.score(group, name)));
        chart(&format!("{group} {name}"), scale, &series)
    };
    let (main, others): (Vec<&Score>, Vec<_>) =
        scores.iter().partition(|score| score.place < MAIN_SCORES);
    let title = match runs {
        [only] => only.label.clone(),
        _ => format!("{} runs", runs.len()),
    };
    let body = html! {
        (summary(runs, &scores))
        @for run in runs.iter().filter(|run| is_starved(run.history.waited_seconds.unwrap_or(0.0), run.history.seconds)) {
            p.note {
                "The devices of " (run.label) " wait for data. Give the loader more workers. "
                "For videos and images with captions, " code { "baton prepare" } " writes shards that load faster."
            }
        }
        h2 { "Training " small { "by update" } }
        @if runs.iter().all(|run| run.history.rate.is_empty()) { p.note { "No update has been logged yet." } }
        div.charts {
            (of_training("Loss", Scale::Fitted, |history| &history.loss)?)
            (of_training("Learning rate", Scale::FromZero, |history| &history.rate)?)
            (of_training("Samples a second", Scale::FromZero, |history| &history.speed)?)
            (of_training("Waiting for data, in % of the time", Scale::FromZero, |history| &history.data_wait)?)
            @if runs.iter().any(|run| !run.history.temperature.is_empty()) {
                (of_training("Temperature", Scale::Fitted, |history| &history.temperature)?)
            }
        }
        @if !main.is_empty() {
            h2 { "Validation " small { "by update" } }
            div.charts { @for score in main { (of_validation(score)?) } }
        }
        details {
            summary { "More curves" }
            div.charts {
                (of_training("Gradient norm", Scale::Fitted, |history| &history.gradient_norm)?)
                @for score in others { (of_validation(score)?) }
            }
        }
        @for (number, run) in runs.iter().enumerate() {
            @if runs.len() > 1 { h2.run { (key(colour(number), &run.label)) } }
            @if let Some(split) = &run.split { (of_split(split)?) }
            @if let Some(section) = &run.findings { (PreEscaped(section)) }
        }
    };
    Ok(document(&title, body))
}

pub fn of_plan(
    &PlanView { name, origin, totals, curve }: &PlanView,
    split: &SplitView,
) -> Result<String> {
    let body = html! {
        p.note { (origin.to_string()) }
        (of_split(split)?)
        h2 { "Physical devices " small { "with all that they hold" } }
        div.scrolls { table {
            tr { @for head in ["Device", "Weights", "Optimizer", "Temporary", "Total", "Limit", "CUDA and NCCL"] { th { (head) } } }
            @for device in totals { tr { @for cell in device.cells() { td { (cell) } } } }
        } }
        @if curve.len() > 1 {
            h2 { "Memory against time " small { "for this placement, with no proportions" } }
            (trade::draw(curve)?)
        }
    };
    Ok(document(&format!("Plan of {name}"), body))
}

fn summary(runs: &[Run], scores: &[&Score]) -> Markup {
    let headlines: Vec<_> = scores.iter().filter(|score| score.place == 0).collect();
    let last = |name: &str, series: Option<&Series>| Some(rounded(name, series?.last()?.1));
    html! {
        div.scrolls { table.summary {
            tr {
                th { "Run" } th { "Updates" } th { "Training time" } th { "Samples/s" } th { "Waiting for data" } th { "Last loss" }
                @for score in &headlines { th { "Last " (score.group) " " (score.name) } }
            }
            @for (number, Run { label, history, .. }) in runs.iter().enumerate() {
                tr {
                    td { (key(colour(number), label)) }
                    td {
                        (count(history.updates))
                        @if history.skipped_updates > 0 { " (" (count(history.skipped_updates)) " skipped)" }
                    }
                    td { (time_span(history.seconds)) }
                    td { @if history.seconds > 0.0 { (format!("{:.1}", history.samples / history.seconds)) } }
                    td { (history.waited_share().map(text::percent).unwrap_or_default()) }
                    td { @if let Some(loss) = history.last_loss { (rounded("loss", loss)) } @else if history.updates > 0 { "not finite" } }
                    @for Score { group, name, .. } in &headlines {
                        td { (last(name, history.score(group, name)).unwrap_or_default()) }
                    }
                }
            }
        } }
    }
}

fn of_split(split: &SplitView) -> Result<Markup> {
    let source = match split.measured_update {
        Some(update) => format!("measured in update {update}"),
        None => "predicted".to_owned(),
    };
    Ok(html! {
        h2 { "Timeline " small { (source) } }
        p.note { (split.description) ". The update takes " (text::seconds(split.timetable.seconds)) "." }
        (devices::timeline(&split.timetable)?)
        div.columns {
            section {
                h2 { "Memory " small { "of temporary tensors" } }
                (devices::memory(&split.devices)?)
                p.note { "A stroke marks the prediction. Weights, gradients and optimizer state come on top." }
            }
            section.layers {
                h2 { "Layers " small { "with their logical devices" } }
                (graph::draw(&split.layers)?)
            }
        }
    })
}

fn document(title: &str, body: Markup) -> String {
    let page = html! {
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " - Baton" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { h1 { (title) } (body) }
        }
    };
    format!("{OPENING}{}\n", page.into_string())
}
