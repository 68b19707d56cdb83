//! The ratio to the peer on every problem, as bars in an SVG picture.

use std::error::Error;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::lineup::Origin;
use super::report::Measurement;

const ROW: i32 = 16;
const MARGIN: i32 = 12;
const TOP: i32 = 52;
/// The width of the bars' field, and of the room for a number beside it.
const FIELD: i32 = 420;
const NUMBER: i32 = 44;
/// About the width of a character.
const LETTER: i32 = 7;

const WIN: RGBColor = RGBColor(0x1F, 0x77, 0xB4);
const LOSS: RGBColor = RGBColor(0xE0, 0x6C, 0x00);
const RULE: RGBColor = RGBColor(0xD0, 0xD0, 0xD0);

fn label(measurement: &Measurement) -> String {
    match &measurement.origin {
        Origin::Default => measurement.problem.to_string(),
        Origin::Asked(plan) => format!("{}  {plan}", measurement.problem),
        Origin::Candidate(place) => format!("{}  #{place}", measurement.problem),
    }
}

/// Bars start at 1 on a logarithmic scale, so that a loss is as long as the win that undoes it.
pub(super) fn svg(title: &str, measurements: &[Measurement]) -> Result<String, Box<dyn Error>> {
    let width_of = |text: fn(&Measurement) -> String| {
        LETTER
            * measurements.iter().map(|measurement| text(measurement).chars().count()).max().unwrap_or(0)
                as i32
    };
    let labels_end = 2 * MARGIN + width_of(|measurement| measurement.group.clone()) + width_of(label);
    let (left, bottom) = (labels_end + NUMBER, TOP + ROW * measurements.len() as i32);
    let octaves = measurements.iter().filter_map(Measurement::ratio).map(f64::log2);
    let (low, high) = octaves.fold((-0.25, 0.25), |(low, high), octave| (octave.min(low), octave.max(high)));
    let x = |ratio: f64| left + (f64::from(FIELD) * (ratio.log2() - low) / (high - low)) as i32;
    let style = |side| ("sans-serif", 15).into_font().color(&BLACK).pos(Pos::new(side, VPos::Center));
    let width = left + FIELD + NUMBER + MARGIN;

    let mut svg = String::new();
    let area =
        SVGBackend::with_string(&mut svg, (width as u32, (bottom + MARGIN) as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    area.draw_text(title, &style(HPos::Left), (MARGIN, 16))?;
    let halves = (high - low < 3.0).then_some([0.7, 0.9, 1.1, 1.5]).into_iter().flatten();
    for tick in (-12..12)
        .map(|octave| f64::powi(2.0, octave))
        .chain(halves)
        .filter(|tick| (low..=high).contains(&tick.log2()))
    {
        area.draw(&PathElement::new(
            [(x(tick), TOP), (x(tick), bottom)],
            if tick == 1.0 { BLACK } else { RULE },
        ))?;
        let text = if tick < 0.5 { format!("1/{}", tick.recip()) } else { tick.to_string() };
        area.draw_text(&text, &style(HPos::Center), (x(tick), TOP - 10))?;
    }
    for (index, measurement) in measurements.iter().enumerate() {
        let top = TOP + ROW * index as i32;
        let middle = top + ROW / 2;
        if index == 0 || measurements[index - 1].group != measurement.group {
            area.draw(&PathElement::new([(MARGIN, top), (width - MARGIN, top)], RULE))?;
            area.draw_text(&measurement.group, &style(HPos::Left), (MARGIN, middle))?;
        }
        area.draw_text(&label(measurement), &style(HPos::Right), (labels_end, middle))?;
        let Some(ratio) = measurement.ratio() else {
            let text = if measurement.figures.is_ok() { "no peer" } else { "not run" };
            area.draw_text(text, &style(HPos::Left), (x(1.0) + 4, middle))?;
            continue;
        };
        let (colour, side, gap) = if ratio >= 1.0 { (WIN, HPos::Left, 4) } else { (LOSS, HPos::Right, -4) };
        let (from, to) = (x(ratio.min(1.0)), x(ratio.max(1.0)));
        area.draw(&Rectangle::new([(from, top + 3), (to, top + ROW - 3)], colour.filled()))?;
        let decimals = if ratio < 0.1 { 3 } else { 2 };
        area.draw_text(&format!("{ratio:.decimals$}"), &style(side), (x(ratio) + gap, middle))?;
    }
    area.present()?;
    drop(area);
    Ok(svg)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::report::tests::measurement;

    #[test]
    fn the_plot_shows_losses_and_missing_rows_and_keeps_a_groups_name_as_text() {
        let rows = [(1, Some(1.04)), (2, Some(0.93)), (3, None)];
        let svg =
            svg("title", &rows.map(|(m, ratio)| measurement("<b>&", m, Origin::Default, ratio))).unwrap();
        for text in ["1.04", "0.93", "not run", "3x8x8 f16 nn", "&lt;b&gt;&amp;", "#E06C00"] {
            assert!(svg.contains(text), "no {text} in {svg}");
        }
    }
}
