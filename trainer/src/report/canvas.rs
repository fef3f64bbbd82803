//! Holds what all drawings share: the surface, the colours and the lettering.

use anyhow::Result;
use maud::{Markup, PreEscaped, html};
use plotters::coord::Shift;
use plotters::prelude::*;

pub type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// The first seven colours are Okabe and Ito's, which stay apart under the common kinds of colour
/// blindness.
pub const COLOURS: [RGBColor; 12] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(200, 190, 40),
    RGBColor(105, 70, 170),
    RGBColor(120, 85, 60),
    RGBColor(90, 100, 110),
    RGBColor(140, 200, 90),
    RGBColor(160, 20, 60),
];
pub const INK: RGBColor = RGBColor(60, 66, 74);
pub const FAINT: RGBColor = RGBColor(228, 231, 235);

pub fn colour(index: usize) -> RGBColor {
    COLOURS[index % COLOURS.len()]
}

pub fn lettering() -> TextStyle<'static> {
    ("sans-serif", 15).into_font().color(&INK)
}

/// Returns an SVG element, in which the library has escaped all text. `label` is for screen readers.
pub fn draw(
    label: &str,
    size: (usize, usize),
    paint: impl FnOnce(&Canvas) -> Result<()>,
) -> Result<Markup> {
    let mut svg = String::new();
    let canvas =
        SVGBackend::with_string(&mut svg, (size.0 as u32, size.1 as u32)).into_drawing_area();
    paint(&canvas)?;
    canvas.present()?;
    drop(canvas);
    Ok(html! { div.drawing role="img" aria-label=(label) { (PreEscaped(svg)) } })
}

/// Draws a name after a patch of its colour.
pub fn key(RGBColor(red, green, blue): RGBColor, name: &str) -> Markup {
    html! { span.key { i style=(format!("background:rgb({red},{green},{blue})")) {} (name) } }
}
