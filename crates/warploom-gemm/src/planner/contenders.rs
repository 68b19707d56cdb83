//! The kernels that are nearly the best for some number of rows, found without weighing every tiling at every number.
//!
//! No tiling gets faster with more rows. So the numbers are taken in rising order, and a tiling's last estimate bounds
//! its later ones: it is weighed again only once the best time has caught up with that.

use std::collections::BTreeMap;

use super::costs::Costs;
use super::division::Division;
use super::model::Estimate;
use super::search::Search;
use crate::pipeline::KLoop;
use crate::problem::Gemm;

/// The regret up to which a kernel contends for a number of rows.
pub(super) const SLACK: f64 = 0.12;

/// A tiling with all the divisions that run on one kernel.
pub(super) struct Contender<'a> {
    pub tiling: &'a Costs,
    pub division: Division,
    /// The index of each number of rows that it contends for, and its time there over the best, less 1.
    pub regrets: Vec<(usize, f64)>,
    /// The costs of the kernel itself once it has been sized, or `None` within if it is illegal.
    sized: Option<Option<Costs>>,
}

impl Contender<'_> {
    /// The costs of its kernel, which may have another epilogue and fewer stages than the tiling. `None` if it is illegal.
    pub(super) fn kernel(&mut self, search: &Search<'_>) -> Option<&Costs> {
        let size = || search.costs(&search.divided(&self.tiling.plan, self.division)?).ok();
        self.sized.get_or_insert_with(size).as_ref()
    }
}

/// What is known of a tiling's time for the rows that are still to come.
#[derive(Clone, Copy, Default)]
struct Bound {
    /// The seconds that it cannot beat.
    least: f64,
    /// At its last estimate of several waves: the seconds to start and end, and the SMs' seconds for each row.
    fixed: f64,
    per_row: f64,
}

impl Bound {
    /// The bound after an `estimate` for `rows` rows of `gemm`, which a tile takes `tile_rows` of.
    fn after(gemm: &Gemm, estimate: &Estimate, rows: u64, tile_rows: u64) -> Self {
        // The last wave may have room for more, and so may the last row of tiles, of which each group has one.
        let full = estimate.sms * (1.0 - estimate.waves.recip());
        let tiles = gemm
            .grouped_axis()
            .map_or(rows.div_ceil(tile_rows), |_| gemm.grouped_tiles(rows, tile_rows, true));
        let per_row = full / (tiles * tile_rows) as f64;
        Self { least: estimate.total, fixed: estimate.fixed, per_row }
    }
}

/// The contenders among `tilings` for each of `all_rows`, which rise.
pub(super) fn contenders<'a>(
    search: &Search<'_>,
    tilings: &'a [Costs],
    all_rows: &[u64],
) -> Vec<Contender<'a>> {
    let mut bounds = vec![Bound::default(); tilings.len()];
    // For each tiling that has any, its contenders.
    let (mut found, mut leader) = (BTreeMap::<usize, Vec<Contender>>::new(), 0);
    for (sample, &rows) in all_rows.iter().enumerate() {
        let (mut times, mut limit) = (Vec::new(), f64::MAX);
        // The last winner goes first, since it soon rules most others out.
        for index in (leader..tilings.len()).chain(0..leader) {
            let (tiling, bound) = (&tilings[index], &mut bounds[index]);
            if bound.least.max(bound.fixed + bound.per_row * rows as f64) > limit {
                continue;
            }
            let floor = tiling.floor(search.gemm, rows);
            if floor > limit {
                // A tiling that makes no sense for these rows may do so for more.
                bound.least = if floor.is_finite() { floor } else { bound.least };
                continue;
            }
            let weigh = |division: Division| {
                let estimate = tiling.estimate(search.gemm, division, rows);
                times.extend((estimate.total <= limit).then(|| (estimate.total, index, division.kernel())));
                estimate
            };
            let best = search
                .divisions(tiling, rows)
                .into_iter()
                .map(weigh)
                .min_by(|a, b| a.total.total_cmp(&b.total));
            if let Some(best) = best.filter(|best| best.total.is_finite()) {
                *bound = Bound::after(
                    search.gemm,
                    &best,
                    rows,
                    tiling.plan.tile[usize::from(tiling.plan.swap)].into(),
                );
                limit = limit.min(best.total * (1.0 + SLACK));
            }
        }

        times.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let mut best = None;
        for (time, index, division) in times {
            if best.is_some_and(|best| time > best * (1.0 + SLACK)) {
                break;
            }
            // Rounding the activations costs accuracy, so it never stands in for a faster plan that does not.
            let rounds = |index: usize| tilings[index].k_loop == KLoop::Rounded;
            if best.is_some() && rounds(index) && !rounds(leader) {
                continue;
            }
            let known = found.entry(index).or_default();
            let place = known.iter().position(|it| it.division == division).unwrap_or_else(|| {
                known.push(Contender { tiling: &tilings[index], division, regrets: Vec::new(), sized: None });
                known.len() - 1
            });
            let contender = &mut known[place];
            if best.is_none() && contender.kernel(search).is_some() {
                (best, leader) = (Some(time), index);
            }
            let is_new = contender.regrets.last().is_none_or(|last| last.0 != sample);
            contender.regrets.extend(best.filter(|_| is_new).map(|best| (sample, time / best - 1.0)));
        }
    }
    found.into_values().flatten().collect()
}
