//! A line of a suite, and its text.

use warploom::{Activation, Plan};

use super::problem::{Kind, Problem, weight_names};
use super::table::{COLUMNS, Cells};
use crate::shape;

/// The most elements that an operand may have, which no device's memory holds.
const MOST_ELEMENTS: u128 = 1 << 40;
/// The most characters in a group's name.
const LONGEST_GROUP: usize = 100;

/// The names of groups that change what their rows mean. The rows of `int4` have that weight.
const KINDS: [(&str, Kind); 3] = [("int4", Kind::Plain), ("fp8", Kind::Scaled), ("grouped", Kind::Grouped)];

/// The one of the [`KINDS`] that `group` is, or starts with before a hyphen.
pub(crate) fn kind_of(group: &str) -> Option<(&'static str, Kind)> {
    let stem = group.split_once('-').map_or(group, |(stem, _)| stem).trim();
    KINDS.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(stem))
}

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

impl Kind {
    /// The name of a group whose rows are of this kind.
    pub(super) fn group(self) -> &'static str {
        KINDS.iter().find(|(_, kind)| *kind == self && self != Self::Plain).map_or("", |(name, _)| name)
    }
}

impl Problem {
    /// The problem's line in a suite that has all the [`COLUMNS`], up to the plan.
    pub(crate) fn to_line(self) -> String {
        let Self { batch, m, n, k, dtype, weight, .. } = self;
        let (group, layout, epilogue) = (self.kind.group(), self.layout(), self.epilogue());
        format!("{group},{batch},{m},{n},{k},{dtype},{layout},{epilogue},{}", weight.unwrap_or_default())
    }

    /// The problem of which `line` is the [`to_line`](Self::to_line).
    pub(crate) fn from_line(line: &str) -> Result<Self, String> {
        let rows = super::parse(&format!("{}\n{line}\n", COLUMNS.join(",")));
        Ok(rows.map_err(|why| why.trim_start_matches("line 2: ").to_owned())?[0].problem)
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
        let (name, kind) = kind_of(group).unwrap_or(("", Kind::Plain));
        let weight = match (name, &*cells.get("weight").to_ascii_lowercase()) {
            ("int4", "" | "int4") => Some("int4"),
            (_, "") => None,
            ("int4" | "fp8", other) => {
                return Err(format!("the group {group:?} takes no weight {other:.40?}"));
            }
            (_, other) => Some(weight_names().find(|known| *known == other).ok_or_else(|| {
                format!(
                    "the weight is one of {}, or empty; not {other:.40?}",
                    Vec::from_iter(weight_names()).join(", ")
                )
            })?),
        };
        let problem = Self { kind, weight, ..Self::plain([batch, m, n, k], dtype, transposed) };
        if !problem.is_plain() && (transposed != [false, true] || batch > 1 && kind != Kind::Grouped) {
            let what =
                if name.is_empty() { "a quantised weight".into() } else { format!("the group {group:?}") };
            return Err(format!("{what} is for linear layers: layout nt, and no batch but of experts"));
        }
        problem.with_epilogue(cells.get("epilogue"))
    }

    pub(super) fn with_epilogue(mut self, text: &str) -> Result<Self, String> {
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
