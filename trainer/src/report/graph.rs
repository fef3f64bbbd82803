//! Draws the layers from top to bottom, each in the colour of its logical device.

use std::collections::HashSet;

use anyhow::Result;
use maud::Markup;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::canvas::{self, INK, colour, lettering};
use crate::run_folder::report_files::Layer;

const BOX: (i32, i32) = (158, 22);
const STEP: (i32, i32) = (182, 34);

pub fn draw(layers: &[Layer]) -> Result<Markup> {
    let places = places(layers);
    let [lanes, rows] =
        [0, 1].map(|axis| places.iter().map(|place| place[axis] + 1).max().unwrap_or(1));
    let size = ((lanes * STEP.0) as usize, (rows * STEP.1) as usize);
    let corner = |layer: usize| (places[layer][0] * STEP.0 + 1, places[layer][1] * STEP.1 + 1);
    canvas::draw("The layers, coloured by logical device", size, |canvas| {
        for (index, layer) in layers.iter().enumerate() {
            for &input in layer.inputs.iter().filter(|&&input| input < index) {
                canvas
                    .draw(&PathElement::new(route(corner(input), corner(index)), INK.mix(0.55)))?;
            }
        }
        for (index, layer) in layers.iter().enumerate() {
            let ((left, top), tint) = (corner(index), colour(layer.device));
            for style in [WHITE.filled(), tint.mix(0.3).filled(), tint.into()] {
                canvas.draw(&Rectangle::new([(left, top), (left + BOX.0, top + BOX.1)], style))?;
            }
            let labels =
                [(&layer.name, HPos::Left, 6), (&layer.device.to_string(), HPos::Right, BOX.0 - 6)];
            for (text, side, indent) in labels {
                let style = lettering().pos(Pos::new(side, VPos::Center));
                canvas.draw_text(text, &style, (left + indent, top + BOX.1 / 2))?;
            }
        }
        Ok(())
    })
}

/// Returns each layer's lane and row. A layer lies below all its inputs, and if it can, under the
/// lowest. One without inputs starts a lane.
fn places(layers: &[Layer]) -> Vec<[i32; 2]> {
    let (mut places, mut taken) = (Vec::<[i32; 2]>::new(), HashSet::new());
    for layer in layers {
        let inputs = layer.inputs.iter().filter_map(|&input| places.get(input));
        let [lane, row] =
            inputs.max_by_key(|place| place[1]).map_or([0, 0], |&[lane, row]| [lane, row + 1]);
        places.extend((lane..).map(|lane| [lane, row]).find(|&place| taken.insert(place)));
    }
    places
}

/// Returns a line between two boxes, given their upper left corners. One that skips rows runs beside
/// its lane.
fn route((from_x, from_y): (i32, i32), (to_x, to_y): (i32, i32)) -> Vec<(i32, i32)> {
    let (gap, middle) = (STEP.1 - BOX.1, BOX.0 / 2);
    let (start, end) = ((from_x + middle, from_y + BOX.1), (to_x + middle, to_y));
    if to_y - from_y == STEP.1 {
        return vec![start, end];
    }
    let (beside, above) = (from_x + (BOX.0 + STEP.0) / 2, to_y - gap / 2);
    let side = (from_x + BOX.0, from_y + BOX.1 / 2);
    vec![side, (beside, side.1), (beside, above), (end.0, above), end]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_towers_stand_side_by_side_above_their_loss() {
        let inputs: [&[usize]; 6] = [&[], &[0], &[], &[2], &[3], &[1, 4]];
        let layers =
            inputs.map(|inputs| Layer { name: String::new(), device: 0, inputs: inputs.into() });
        assert_eq!(places(&layers), [[0, 0], [0, 1], [1, 0], [1, 1], [1, 2], [1, 3]]);
    }
}
