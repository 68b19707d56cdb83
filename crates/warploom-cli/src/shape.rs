//! Sizes and shapes, as people type them and as spreadsheets save them.

use std::str::FromStr;

/// What may stand between groups of three digits, besides a comma and a point.
const GAPS: [char; 6] = ['_', ' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// Reads a whole number, such as `4096`, `4,096` or `4096.0`.
pub(crate) fn size(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let is_mark = |letter: char| matches!(letter, ',' | '.');
    let is_zeros = |digits: &str| !digits.is_empty() && digits.bytes().all(|digit| digit == b'0');
    let whole = match text.rsplit_once(is_mark) {
        Some((whole, "000")) if whole.len() <= 3 && whole.parse::<u16>().is_ok() => {
            return Err(format!("{text:?} could be {whole} or {whole}000; write the digits alone"));
        }
        Some((whole, zeros)) if is_zeros(zeros) && !whole.contains(&text[whole.len()..][..1]) => whole,
        _ => text,
    };
    let groups: Vec<_> = whole.split(|letter| is_mark(letter) || GAPS.contains(&letter)).collect();
    let is_in_threes = (1..=3).contains(&groups[0].len()) && groups[1..].iter().all(|group| group.len() == 3);
    let is_grouped = is_in_threes && !whole.starts_with('0');
    let digits = if is_grouped { groups.concat() } else { whole.into() };
    digits.parse().map_err(|_| format!("{text:.40?} is not a size"))
}

/// Sizes such as `4096x768` or `(4096, 768)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Shape(pub(crate) Vec<usize>);

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const TIMES: [char; 4] = ['x', 'X', '×', '*'];
        let text = text.trim().trim_start_matches(['(', '[']).trim_end_matches([')', ']']);
        let sizes: Vec<_> = match text.contains(TIMES) {
            true => text.split(TIMES).collect(),
            false => text.strip_suffix(',').unwrap_or(text).split(',').collect(),
        };
        let read = |text: &str| match text.as_bytes() {
            // A list that has this was meant as one number, like 4,096.
            [b'0', b'0'..=b'9', ..] => Err(format!("{text:?} is not a size")),
            _ => size(text),
        };
        let sizes = sizes.into_iter().map(read).collect::<Result<_, _>>();
        sizes.map(Self).map_err(|why| format!("{why}; a shape is written as 4096x768"))
    }
}

#[cfg(test)]
mod tests {
    use warploom_core::fuzz;

    use super::*;

    #[test]
    fn a_size_is_read_in_any_locale_unless_it_has_two_readings() {
        for text in
            ["4096", " 4,096", "4.096", "4\u{202f}096", "4'096", "4_096", "4096.0", "4.096,00", "4096.000"]
        {
            assert_eq!(size(text), Ok(4096), "{text}");
        }
        assert_eq!(["1,000,000", "32 000", "32,000.000"].map(size), [1_000_000, 32_000, 32_000].map(Ok));
        assert!(size("32,000").unwrap_err().contains("32 or 32000"));
        for text in ["", "1.5", "0.128", "40,96", "4.10E+03", "4k", "-1", "64 64", "99999999999999999999"] {
            assert!(size(text).unwrap_err().contains("is not a size"), "{text}");
        }
    }

    const TYPED: [&str; 8] =
        ["2x3072", "2X3072", " 2 x 3072 ", "2×3,072", "2*3_072", "2,3072", "(2, 3072)", "[2, 3072,]"];

    #[test]
    fn shapes_parse_as_people_type_them() {
        for text in TYPED {
            assert_eq!(text.parse(), Ok(Shape(vec![2, 3072])), "{text}");
        }
        for text in ["", "2x", "2x-3", "4,096", "2,,3", "1.5x2"] {
            assert!(text.parse::<Shape>().unwrap_err().contains("is not a size"), "{text}");
        }
    }

    #[test]
    fn a_damaged_shape_is_refused_in_one_line_or_keeps_its_digits() {
        let digits = |text: &str| text.replace(|letter| !matches!(letter, '1'..='9'), "");
        for text in fuzz::damaged_text(&TYPED, "x ,000 .0 ' + )", 3000) {
            match text.parse::<Shape>() {
                Ok(shape) => assert_eq!(digits(&format!("{shape:?}")), digits(&text)),
                Err(why) => assert!(!why.contains(char::is_control), "{why}"),
            }
        }
    }
}
