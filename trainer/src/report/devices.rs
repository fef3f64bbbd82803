//! Draws what the devices do in one update, and the memory that they take.

use anyhow::Result;
use bytesize::ByteSize;
use maud::{Markup, html};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::canvas::{self, FAINT, INK, colour, key, lettering};
use super::curves::short;
use crate::run_folder::report_files::DeviceMemory;
use crate::text::percent;
use crate::timetable::{LETTERS, Timetable};

/// Each timeline has a class, a width and a step between the slices that it draws. The style sheet
/// shows one of the two.
const TIMELINES: [(&str, usize, usize); 2] = [("wide", 1160, 1), ("narrow", 400, 4)];
const ROW_HEIGHT: usize = 30;
/// Each of [`LETTERS`] has this index into the palette.
const ACTION_COLOURS: [usize; LETTERS.len()] = [0, 4, 3, 1, 5, 2];
const BAR_SIZE: (usize, usize) = (200, 16);

pub fn timeline(timetable: &Timetable) -> Result<Markup> {
    let is_drawn = |letter: char| timetable.rows.iter().any(|row| row.slices.contains(letter));
    Ok(html! {
        @for (class, width, step) in TIMELINES { div.timeline.(class) { (actions(timetable, width, step)?) } }
        p.keys {
            @for ((letter, name, _), index) in LETTERS.into_iter().zip(ACTION_COLOURS) {
                @if is_drawn(letter) { (key(colour(index), name)) }
            }
            (key(FAINT, "idle"))
        }
    })
}

fn actions(Timetable { seconds, rows }: &Timetable, width: usize, step: usize) -> Result<Markup> {
    let (length, unit) = if *seconds < 1.0 { (1e3 * seconds, "ms") } else { (*seconds, "s") };
    let size = (width, ROW_HEIGHT * rows.len().max(1) + 26);
    canvas::draw("Each device's actions over one update", size, |canvas| {
        let mut chart = ChartBuilder::on(canvas)
            .margin_left(68)
            .margin_right(72)
            .x_label_area_size(26)
            .build_cartesian_2d(0.0..length.max(1e-6), 0.0..rows.len().max(1) as f64)?;
        chart
            .configure_mesh()
            .disable_mesh()
            .x_labels((width / 130).max(4))
            .axis_style(INK.mix(0.4))
            .label_style(lettering())
            .x_label_formatter(&|&time| format!("{} {unit}", short(time)))
            .draw()?;
        for (number, row) in rows.iter().enumerate() {
            let middle = (rows.len() - number) as f64 - 0.5;
            let slices = Vec::from_iter(row.slices.bytes().step_by(step));
            let time = |slice: usize| length * slice as f64 / slices.len().max(1) as f64;
            let block = |from, to, fill: RGBColor| {
                let corners = [(time(from), middle + 0.4), (time(to), middle - 0.4)];
                Rectangle::new(corners, fill.filled())
            };
            let (mut blocks, mut from) = (vec![block(0, slices.len(), FAINT)], 0);
            for run in slices.chunk_by(u8::eq) {
                let action = LETTERS.iter().position(|(letter, ..)| *letter == char::from(run[0]));
                let fill = action.map(|it| colour(ACTION_COLOURS[it]));
                blocks.extend(fill.map(|fill| block(from, from + run.len(), fill)));
                from += run.len();
            }
            chart.draw_series(blocks)?;
            let (right, height) = chart.backend_coord(&(length, middle));
            let style = lettering().pos(Pos::new(HPos::Left, VPos::Center));
            canvas.draw_text(&format!("device {}", row.device), &style, (0, height))?;
            let idle = format!("{} idle", percent(row.idle_share));
            canvas.draw_text(&idle, &style, (right + 10, height))?;
        }
        Ok(())
    })
}

/// Draws a bar for each device's whole budget, filled to the peak, with a stroke at the prediction.
pub fn memory(devices: &[DeviceMemory]) -> Result<Markup> {
    let is_measured = devices.iter().any(|device| device.peak_bytes.is_some());
    let bar = |device: &DeviceMemory| {
        let used = device.peak_bytes.unwrap_or(device.predicted_bytes);
        let share = |bytes: u64| bytes as f64 / device.budget_bytes.max(1) as f64;
        let (width, height) = (BAR_SIZE.0 as i32, BAR_SIZE.1 as i32);
        let along = |bytes| ((share(bytes) * f64::from(width)) as i32).clamp(1, width - 1);
        let label = format!("{} of the budget", percent(share(used)));
        let drawing = canvas::draw(&label, BAR_SIZE, |canvas| {
            for (end, fill) in [(width, FAINT), (along(used), colour(device.index))] {
                canvas.draw(&Rectangle::new([(0, 2), (end, height - 2)], fill.filled()))?;
            }
            let mark = along(device.predicted_bytes);
            Ok(canvas.draw(&PathElement::new([(mark, 0), (mark, height)], INK))?)
        })?;
        anyhow::Ok(html! { td.bar { (drawing) } td { (percent(share(used))) } })
    };
    Ok(html! {
        div.scrolls { table.memory {
            tr {
                th { "Logical" } th { "On" } th colspan="2" { "Share of the budget" }
                @if is_measured { th { "Peak" } } th { "Predicted" } th { "Budget" }
            }
            @for device in devices {
                tr {
                    td { (key(colour(device.index), &device.index.to_string())) }
                    td { (device.physical) }
                    (bar(device)?)
                    @for bytes in device.peak_bytes.into_iter().chain([device.predicted_bytes, device.budget_bytes]) {
                        td { (ByteSize(bytes).to_string()) }
                    }
                }
            }
        } }
    })
}
