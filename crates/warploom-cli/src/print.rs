//! Numbers and arrays as text for people.

use warploom::{DType, Device, Result, TensorView, bf16, f16};

/// As in NumPy: an array of more elements than this shows only [`EDGE`] at each end of each axis.
const THRESHOLD: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;
const MOST_DECIMALS: usize = 8;

/// A quantity with the prefix of its unit, as in `721.3 T`.
pub(crate) fn scaled(quantity: f64) -> String {
    const PREFIXES: [&str; 6] = ["", "k", "M", "G", "T", "P"];
    let power = ((quantity.log10() / 3.0) as usize).min(PREFIXES.len() - 1);
    format!("{:.1} {}", quantity / 1000_f64.powi(power as i32), PREFIXES[power])
}

/// The array as NumPy's `print` shows it. Only the elements that are shown leave the device.
pub(crate) fn array(view: TensorView) -> Result<String> {
    let shape = view.shape();
    if shape.contains(&0) {
        return Ok("[]".into());
    }
    let is_shortened = shape.iter().product::<usize>() > THRESHOLD;
    let shown = |&size: &usize| match size {
        _ if is_shortened && size > 2 * EDGE => {
            (0..EDGE).map(Some).chain([None]).chain((size - EDGE..size).map(Some)).collect()
        }
        _ => (0..size).map(Some).collect(),
    };
    let axes: Vec<Vec<Option<usize>>> = shape.iter().map(shown).collect();

    let mut elements = vec![view];
    for (axis, indices) in axes.iter().enumerate() {
        let slices = elements
            .iter()
            .flat_map(|view| indices.iter().flatten().map(move |&i| view.narrow(axis, i..i + 1)));
        elements = slices.collect::<Result<_>>()?;
    }
    let texts = if view.dtype().is_float() {
        floats(&read(&elements, DType::F64)?, view.dtype())
    } else {
        read::<i64>(&elements, DType::I64)?.iter().map(i64::to_string).collect()
    };
    let width = texts.iter().map(String::len).max().unwrap_or(0);
    Ok(nest(&axes, 1, &mut texts.iter().map(|text| format!("{text:>width$}"))))
}

fn read<T: warploom::Element>(elements: &[TensorView], wide: DType) -> Result<Vec<T>> {
    elements
        .iter()
        .map(|element| Ok(element.to_device(&Device::cpu())?.to_dtype(wide)?.to_vec()?[0]))
        .collect()
}

/// Each value with the fewest digits that identify it, padded so that the points line up.
fn floats(values: &[f64], dtype: DType) -> Vec<String> {
    let sizes = || values.iter().map(|value| value.abs()).filter(|size| size.is_finite() && *size > 0.0);
    let (least, most) = (sizes().fold(f64::INFINITY, f64::min), sizes().fold(0.0, f64::max));
    let is_scientific = most >= 1e8 || least < 1e-4 || most / least > 1e3;
    let parts = |&value: &f64| {
        let with = |decimals| {
            if is_scientific { format!("{value:.decimals$e}") } else { format!("{value:.decimals$}") }
        };
        let identifies = |text: &String| text.parse().is_ok_and(|shown| rounded(shown, dtype) == value);
        let text = (0..MOST_DECIMALS).map(with).find(identifies).unwrap_or_else(|| with(MOST_DECIMALS));
        let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        (whole.to_owned(), fraction.trim_end_matches('0').to_owned(), exponent.parse::<i32>().unwrap_or(0))
    };
    let parts: Vec<_> = values.iter().map(parts).collect();
    let decimals = parts.iter().map(|(_, fraction, _)| fraction.len()).max().unwrap_or(0);
    let text = |(value, (whole, fraction, exponent)): (&f64, (String, String, i32))| match is_scientific {
        _ if !value.is_finite() => whole.to_lowercase(),
        true => format!("{whole}.{fraction:0<decimals$}e{exponent:+03}"),
        false => format!("{whole}.{fraction:<decimals$}"),
    };
    values.iter().zip(parts).map(text).collect()
}

/// The nearest value of `dtype`. bf16 stands for the fp8 types, whose values it holds.
fn rounded(value: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F64 => value,
        DType::F32 | DType::TF32 => (value as f32).into(),
        DType::F16 => f16::from_f64(value).into(),
        _ => bf16::from_f64(value).into(),
    }
}

/// Brackets the next texts along `axes`, where `None` is the gap. `indent` counts the open brackets.
fn nest(axes: &[Vec<Option<usize>>], indent: usize, texts: &mut dyn Iterator<Item = String>) -> String {
    let Some((indices, inner)) = axes.split_first() else { return texts.next().unwrap_or_default() };
    let (mut text, mut column) = (String::from("["), indent);
    for (position, index) in indices.iter().enumerate() {
        let item = index.map_or("...".into(), |_| nest(inner, indent + 1, texts));
        if position > 0 && inner.is_empty() && column + 1 + item.len() <= LINE_WIDTH - indent {
            text.push(' ');
            column += 1;
        } else if position > 0 {
            text = format!("{}{}{:indent$}", text.trim_end(), "\n".repeat(inner.len().max(1)), "");
            column = indent;
        }
        column += item.len();
        text += &item;
    }
    text + "]"
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed<T: warploom::Element>(elements: &[T], shape: &[usize]) -> String {
        array(TensorView::from_slice(elements, shape).unwrap()).unwrap()
    }

    #[test]
    fn arrays_print_as_in_numpy() {
        assert_eq!(printed(&[1.0_f32, -2.5, 0.1, 30.0], &[2, 2]), "[[ 1.  -2.5]\n [ 0.1 30. ]]");
        assert_eq!(printed(&[1e-5, 2.25, f64::NAN], &[3]), "[1.00e-05 2.25e+00      nan]");
        assert_eq!(printed(&[1.0 / 3.0_f64], &[1]), "[0.33333333]");
        assert_eq!(
            printed(&[i64::MAX, -1], &[2, 1, 1]),
            "[[[9223372036854775807]]\n\n [[                 -1]]]"
        );
        assert_eq!(printed(&[0.3, 258.0].map(bf16::from_f32), &[2]), "[  0.3 258. ]");
        assert_eq!(printed(&[7_u8], &[]), "7");
        assert_eq!(printed::<f32>(&[], &[2, 0]), "[]");
    }

    #[test]
    fn a_large_array_shows_its_edges() {
        let counting: Vec<i32> = (0..1400).collect();
        let lines: Vec<_> = printed(&counting, &[7, 200]).lines().map(str::to_owned).collect();
        assert_eq!(lines[0], "[[   0    1    2 ...  197  198  199]");
        assert_eq!(lines[3..5], [" ...", " [ 800  801  802 ...  997  998  999]"]);
        assert_eq!(lines.len(), 7);
    }

    #[test]
    fn quantities_take_the_prefix_that_fits() {
        assert_eq!([0.0, 999.0, 7.213e14].map(scaled), ["0.0 ", "999.0 ", "721.3 T"]);
    }
}
