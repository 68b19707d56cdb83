//! A line of a suite, and its text.

use warploom::{Activation, Plan};

use super::problem::{Kind, Problem};
use super::table::{COLUMNS, Cells};
use crate::shape;

/// The most elements that an operand may have, which no device's memory holds.
const MOST_ELEMENTS: u128 = 1 << 40;
/// The most characters in a group's name.
const LONGEST_GROUP: usize = 100;

/// What a group's name is, or starts with before a hyphen.
const KINDS: [(&str, Kind); 3] = [("int4", Kind::Int4), ("fp8", Kind::Scaled), ("grouped", Kind::Grouped)];

/// One line of a suite.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Row {
    /// It has no control characters, so it can be shown as it is.
    pub group: String,
    pub problem: Problem,
    /// The choices that it fixes, if any.
    pub plan: Plan,
}

impl Row {
    pub(super) fn parse(cells: &Cells) -> Result<Self, String> {
        let group = cells.get("group");
        // XML has no way to write the last two.
        let is_unprintable = |letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}');
        if group.contains(is_unprintable) || group.chars().count() > LONGEST_GROUP {
            return Err(format!(
                "a group's name has up to {LONGEST_GROUP} printable characters, not {group:.40?}"
            ));
        }
        let problem = Problem::parse(cells)?;
        let plan = cells.plan().parse().map_err(|error: warploom::Error| error.to_string())?;
        Ok(Self { group: group.into(), problem, plan })
    }

    pub(super) fn is_in(&self, group: &str) -> bool {
        self.group.eq_ignore_ascii_case(group.trim())
    }
}

impl Problem {
    /// A suite of this problem alone.
    pub(crate) fn to_suite(self) -> String {
        let Self { batch, m, n, k, dtype, .. } = self;
        format!(
            "{}\n{},{batch},{m},{n},{k},{dtype},{},{},\n",
            COLUMNS.join(","),
            KINDS.iter().find(|(_, kind)| *kind == self.kind).map_or("", |(name, _)| name),
            self.layout(),
            self.epilogue()
        )
    }

    fn parse(cells: &Cells) -> Result<Self, String> {
        let size = |name: &str| match (name, cells.get(name)) {
            ("batch", "") => Ok(1),
            (_, "") => Err(format!("{name} is empty")),
            (_, text) => match shape::size(text).map_err(|why| format!("{name}: {why}"))? {
                0 => Err(format!("{name} must be above 0")),
                size => Ok(size),
            },
        };
        let [batch, m, n, k] = [size("batch")?, size("m")?, size("n")?, size("k")?];
        let fits =
            |[x, y]: [usize; 2]| (x as u128 * y as u128).saturating_mul(batch as u128) <= MOST_ELEMENTS;
        if ![[m, k], [k, n], [m, n]].into_iter().all(fits) {
            return Err(format!("{batch}x{m}x{n}x{k} has an operand of over 2^40 elements"));
        }
        let dtype = cells.get("dtype").parse().map_err(|error: warploom::Error| error.to_string())?;
        let transposed = match &*cells.get("layout").to_ascii_lowercase() {
            "nn" | "" => [false, false],
            "nt" => [false, true],
            "tn" => [true, false],
            "tt" => [true, true],
            other => return Err(format!("the layout is nn, nt, tn or tt, not {other:.40?}")),
        };
        let group = cells.get("group");
        let stem = group.split_once('-').map_or(group, |(stem, _)| stem).trim();
        let named = KINDS.iter().find(|(name, _)| name.eq_ignore_ascii_case(stem));
        let kind = named.map_or(Kind::Plain, |&(_, kind)| kind);
        if kind != Kind::Plain && (transposed != [false, true] || batch > 1 && kind != Kind::Grouped) {
            return Err(format!(
                "the group {group:?} is for linear layers: layout nt, and no batch but of experts"
            ));
        }
        Self { kind, ..Self::plain([batch, m, n, k], dtype, transposed) }.with_epilogue(cells.get("epilogue"))
    }

    fn with_epilogue(mut self, text: &str) -> Result<Self, String> {
        for step in text.to_ascii_lowercase().split('+').map(str::trim) {
            match step {
                "" | "none" => {}
                _ if self.activation.is_some() => {
                    return Err(format!("in {text:.40?}, the activation must come last"));
                }
                "bias" => self.bias = true,
                "add" => self.add = true,
                "swiglu" => (self.activation, self.gated) = (Some(Activation::Silu), true),
                "geglu" => (self.activation, self.gated) = (Some(Activation::Gelu), true),
                name => {
                    self.activation = Some(name.parse().map_err(|error| format!("{error}; or bias, or add"))?)
                }
            }
        }
        if self.gated && (self.add || !self.n.is_multiple_of(2)) {
            return Err(format!("{text:.40?} is gated, so it needs an even n and takes no add"));
        }
        Ok(self)
    }
}
