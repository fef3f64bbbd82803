//! Draws the trade of memory against time.

use anyhow::Result;
use bytesize::ByteSize;
use maud::{Markup, html};
use plotters::prelude::*;

use super::canvas::{self, FAINT, INK, colour, lettering};
use crate::run_folder::report_files::CurvePoint;
use crate::text::{self, percent, size_argument};

const SIZE: (usize, usize) = (520, 240);

pub fn draw(points: &[CurvePoint]) -> Result<Markup> {
    let places =
        Vec::from_iter(points.iter().map(|it| (it.fullest_bytes as f64, it.update_seconds)));
    let (widest, highest) =
        places.iter().fold((1.0, 1e-9), |(x, y), it| (it.0.max(x), it.1.max(y)));
    let drawing =
        canvas::draw("An update's time by the memory of the fullest device", SIZE, |canvas| {
            let mut chart = ChartBuilder::on(canvas)
                .margin(8)
                .margin_right(30)
                .x_label_area_size(22)
                .y_label_area_size(70)
                .build_cartesian_2d(0.0..1.05 * widest, 0.0..1.05 * highest)?;
            chart
                .configure_mesh()
                .x_labels(5)
                .y_labels(6)
                .max_light_lines(0)
                .bold_line_style(FAINT)
                .axis_style(INK.mix(0.4))
                .label_style(lettering())
                .x_label_formatter(&|&bytes| ByteSize(bytes as u64).to_string())
                .y_label_formatter(&|&seconds| text::seconds(seconds))
                .draw()?;
            chart.draw_series(LineSeries::new(places.clone(), colour(0).stroke_width(2)))?;
            chart.draw_series(places.iter().map(|&at| Circle::new(at, 3, colour(0).filled())))?;
            Ok(())
        })?;
    Ok(html! {
        div.columns {
            section { figure { (drawing) } }
            section { div.scrolls { table {
                tr { th { "--device-memory" } th { "Fullest device" } th { "All devices" } th { "Update" } th { "Recomputed" } }
                @for point in points {
                    tr {
                        td { (size_argument(point.device_memory).1) }
                        @for bytes in [point.fullest_bytes, point.total_bytes] { td { (ByteSize(bytes).to_string()) } }
                        td { (text::seconds(point.update_seconds)) }
                        td { (percent(point.recomputed_share)) }
                    }
                }
            } } }
        }
    })
}
