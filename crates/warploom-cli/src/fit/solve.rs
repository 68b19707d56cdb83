//! Fitting the constants of the planner's own model to timings.
//!
//! The planner only compares plans for one problem, and only the fast ones matter. So the error of a timing is mostly
//! how far its estimate is off *beside its rivals'*, and it counts less the slower the plan both is and seems. Each
//! constant is also pulled towards the value that it had, so that what the timings do not show stays as it was.

use std::sync::Arc;

use rayon::prelude::*;
use warploom_gemm::{Constants, Estimator};

/// How much the error that a race's plans have in common counts, beside their differences.
const COMMON_ERROR: f64 = 0.35;
/// The logarithm of a plan's time over the best at which it counts half.
const FAR_BEHIND: f64 = 0.25;
/// The error past which the loss grows in proportion and no longer as the square, so that outliers do not rule.
const OUTLIER: f64 = 0.03;
/// The loss for the square of the logarithm by which a constant moves.
const PULL: f64 = 0.15;
const ITERATIONS: usize = 8;
/// The relative change of a constant by which derivatives are taken. It is large enough to step over small kinks.
const NUDGE: f64 = 0.03;

/// The plans of one race, each with its measured seconds.
pub(super) struct Rivals(pub Vec<(Estimator, f64)>);

impl Rivals {
    /// The measured time of the plan with the lowest estimate by `constants`, over the best measured time.
    pub(super) fn regret(&self, constants: &Arc<Constants>) -> f64 {
        let estimated = self.0.iter().map(|(estimator, seconds)| (estimator(constants), *seconds));
        let (_, chosen) = estimated.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a race has plans");
        chosen / least(self.0.iter().map(|(_, seconds)| *seconds))
    }

    /// For each plan, the logarithm of its estimate by `constants` over its measured time.
    pub(super) fn errors(&self, constants: &Arc<Constants>) -> Vec<f64> {
        self.0.iter().map(|(estimator, seconds)| (estimator(constants) / seconds).ln()).collect()
    }

    /// How much each plan counts, by how close to the best it is or, by `constants`, seems to be.
    fn weights(&self, constants: &Arc<Constants>) -> Vec<f64> {
        let times: Vec<_> =
            self.0.iter().map(|(estimator, seconds)| [estimator(constants), *seconds]).collect();
        let best = [0, 1].map(|which| least(times.iter().map(|time| time[which])));
        let behind = |time: &[f64; 2]| (time[0] / best[0]).min(time[1] / best[1]).ln() / FAR_BEHIND;
        times.iter().map(|time| (1.0 + behind(time).powi(2)).recip()).collect()
    }
}

fn least(numbers: impl Iterator<Item = f64>) -> f64 {
    numbers.fold(f64::INFINITY, f64::min)
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The loss of some races, with each plan's weight as it is near one set of constants.
pub(super) struct Objective<'a> {
    races: &'a [Rivals],
    weights: Vec<Vec<f64>>,
}

impl<'a> Objective<'a> {
    pub(super) fn near(values: &[f64], races: &'a [Rivals]) -> Self {
        let constants = Constants::new(values.iter().copied());
        Self { races, weights: races.iter().map(|race| race.weights(&constants)).collect() }
    }

    /// Each plan's error by the constants `values`, less most of what its race has in common.
    fn residuals(&self, values: &[f64]) -> Vec<f64> {
        let constants = Constants::new(values.iter().copied());
        let of_race = |(race, weights): (&Rivals, &Vec<f64>)| {
            let errors = race.errors(&constants);
            let common = dot(&errors, weights) / weights.iter().sum::<f64>();
            errors.into_iter().map(move |error| error - (1.0 - COMMON_ERROR) * common)
        };
        self.races.iter().zip(&self.weights).flat_map(of_race).collect()
    }

    /// The pseudo-Huber loss of the constants `values`.
    pub(super) fn loss(&self, values: &[f64]) -> f64 {
        let each =
            |(residual, weight): (f64, &f64)| weight * 2.0 * OUTLIER * (residual.hypot(OUTLIER) - OUTLIER);
        self.residuals(values).into_iter().zip(self.weights.iter().flatten()).map(each).sum()
    }
}

/// Fits the constants with the indices `free`, from the positive values `start`, by Levenberg and Marquardt's method
/// on their logarithms.
pub(super) fn fit(start: &[f64], free: &[usize], races: &[Rivals]) -> Vec<f64> {
    let values = |moves: &[f64]| {
        let mut values = start.to_vec();
        free.iter().zip(moves).for_each(|(&index, moved)| values[index] *= moved.exp());
        values
    };
    let (mut moves, mut damping) = (vec![0.0; free.len()], 0.1);
    for _ in 0..ITERATIONS {
        let objective = Objective::near(&values(&moves), races);
        let residuals = objective.residuals(&values(&moves));
        let scale = |(weight, residual): (&f64, &f64)| (weight * OUTLIER / residual.hypot(OUTLIER)).sqrt();
        let scales: Vec<_> = objective.weights.iter().flatten().zip(&residuals).map(scale).collect();
        let scaled = |numbers: &[f64]| {
            Vec::from_iter(numbers.iter().zip(&scales).map(|(number, scale)| number * scale))
        };

        let slope = |index: usize| {
            let [above, below] = [NUDGE, -NUDGE].map(|nudge| {
                let mut nudged = moves.clone();
                nudged[index] += nudge;
                objective.residuals(&values(&nudged))
            });
            scaled(&Vec::from_iter(
                above.iter().zip(below).map(|(above, below)| (above - below) / (2.0 * NUDGE)),
            ))
        };
        let slopes: Vec<_> = (0..free.len()).into_par_iter().map(slope).collect();
        let normal: Vec<Vec<_>> =
            slopes.par_iter().map(|a| slopes.iter().map(|b| dot(a, b)).collect()).collect();
        let residuals = scaled(&residuals);
        let descent: Vec<_> =
            slopes.iter().zip(&moves).map(|(slope, moved)| -dot(slope, &residuals) - PULL * moved).collect();

        let loss = |moves: &[f64]| objective.loss(&values(moves)) + PULL * dot(moves, moves);
        let before = loss(&moves);
        for _ in 0..6 {
            let step = solve(&normal, PULL + damping, &descent);
            let trial: Vec<_> = moves.iter().zip(step).map(|(moved, step)| moved + step).collect();
            if loss(&trial) < before {
                (moves, damping) = (trial, damping / 3.0);
                break;
            }
            damping *= 4.0;
        }
    }
    values(&moves)
}

/// Solves `(matrix + ridge · I) x = right` for a positive semidefinite matrix, by Gauss and Seidel's sweeps.
fn solve(matrix: &[Vec<f64>], ridge: f64, right: &[f64]) -> Vec<f64> {
    let mut x = vec![0.0; right.len()];
    for (index, row) in std::iter::repeat_n(matrix.iter().enumerate(), 300).flatten() {
        x[index] += (right[index] - dot(row, &x) - ridge * x[index]) / (row[index] + ridge);
    }
    x
}
