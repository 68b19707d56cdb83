//! Faults that users of GEMM libraries have met, most of them as silently wrong answers. Each is named by what
//! must hold. Operands are row-major ones unless a row says otherwise.
//!
//! | Faults of | CPU | Simulator | Software Vulkan | AMD's stand-in | Real GPU |
//! |---|---|---|---|---|---|
//! | Layouts, numbers, ranges, calls, scales, groups | here | here | here | here | here |
//! | Grids | here | last tiles† | here | | here |
//! | Offsets past 32 bits | here, ignored | last tiles† | | `amd/host.rs` | here |
//! | Subgroup sizes, small shared memory | | † | its own | its own | its own |
//! | Tuning; shared, damaged or moved caches | | `suite/caches.rs` | the same | | the same |
//! | Streams and graphs | | | | `amd/runtime.rs` | `suite/cuda.rs` |
//!
//! † In `warploom-gemm/tests/limits.rs`. Two faults lie in code that all devices share: the `warploom` crate tests
//! that no wrong plan wins a tuning, and the command that GPTQ's two versions are read alike.

mod calls;
mod formats;
mod functions;
mod grids;
mod large;
mod layouts;
mod numbers;
mod quantized;
mod ranges;
mod routing;
mod transformer;
mod unstaged;
mod waves;

use std::collections::HashSet;

use warploom::Result;

use crate::case::Case;
use crate::choices::{Choice, value_of};
use crate::{Scale, Suite};

type Row = (&'static str, fn(&Suite) -> Result<()>);

macro_rules! rows {
    ($($row:ident),* $(,)?) => {
        pub(super) const ROWS: &[super::Row] = &[$((stringify!($row), $row)),*];
    };
}
use rows;

pub(crate) fn applicable(suite: &Suite) -> impl Iterator<Item = Row> {
    let grids = if suite.is_emulated { &[] } else { grids::ROWS };
    let large = if suite.scale == Scale::Full { large::ROWS } else { &[] };
    [
        layouts::ROWS,
        numbers::ROWS,
        calls::ROWS,
        quantized::ROWS,
        routing::ROWS,
        formats::ROWS,
        ranges::ROWS,
        functions::ROWS,
        transformer::ROWS,
        unstaged::ROWS,
        waves::ROWS,
        grids,
        large,
    ]
    .into_iter()
    .flatten()
    .copied()
}

impl Case {
    /// This product under the best plan for each combination of values of `keys`, the planner's choice first.
    fn under_each(&self, suite: &Suite, keys: &[&str]) -> Result<Vec<Case>> {
        let Some(target) = suite.device.target() else { return Ok(vec![self.clone()]) };
        let extended = |sets: Vec<Vec<Choice>>, key: &&str| {
            let values = Choice::all().into_iter().filter(|choice| choice.key == *key);
            values.flat_map(|choice| sets.iter().map(move |set| [&set[..], &[choice]].concat())).collect()
        };
        let (mut plans, mut seen) = (vec![self.best_plan(&target, self.plan.clone())?], HashSet::new());
        for choices in keys.iter().fold(vec![Vec::new()], extended) {
            plans.extend(self.planner(&target).forced(&choices)?);
        }
        plans.retain(|plan| seen.insert(keys.iter().map(|key| value_of(plan, key)).collect::<Vec<_>>()));
        Ok(plans.into_iter().map(|plan| Case { plan, ..self.clone() }).collect())
    }

    /// [`expect`](Self::expect), on every atom that can compute this product.
    fn expect_of_each_atom(&self, suite: &Suite, want: impl Fn(usize) -> f64) -> Result<()> {
        self.under_each(suite, &["atom"])?.iter().try_for_each(|case| case.expect(suite, &want))
    }
}
