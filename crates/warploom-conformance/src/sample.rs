//! The suite's seeded products as problems without data, for tests that build kernels and do not run them.

use std::fmt;
use std::str::FromStr;

use warploom::{Error, Plan, Result};
use warploom_core::{Problem, error};

use crate::choices::Planner;
use crate::epilogues::Fused;
use crate::quantized::Quantized;
use crate::{Suite, generate, pairs};

/// One seeded product, written as its kind and its seed, such as `epilogue 17`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sample {
    /// One of [`Suite::random`].
    Random(u64),
    /// One of [`Suite::pairs`].
    Ragged(u64),
    /// One of [`Suite::epilogues`].
    Epilogue(u64),
    /// One of [`Suite::quantized`].
    Quantized(u64),
}

impl Sample {
    /// The products of [`Suite::pairs`] on the device of `suite`, each with its plan.
    pub fn pairs(suite: &Suite) -> Result<Vec<(Self, Plan)>> {
        let (cases, _) = pairs::cover(suite, &suite.target()?)?;
        Ok(cases.into_iter().map(|(seed, plan)| (Self::Ragged(seed), plan)).collect())
    }

    /// The product at the scale of `suite`, as the planner sees it.
    pub fn problem(self, suite: &Suite) -> Result<Problem> {
        let mut problem = match self {
            Self::Random(seed) => generate::case(suite, seed).problem(),
            Self::Ragged(seed) => generate::ragged(suite, seed).problem(),
            Self::Epilogue(seed) => Fused::new(suite, seed).problem(),
            Self::Quantized(seed) => Quantized::random(suite, seed).problem(),
        }?;
        // Host tensors start on 64 bytes, and on 128 only by chance.
        problem.change_matrices(|_, matrix| {
            if matrix.alignment == 64 {
                matrix.alignment = 128;
            }
        });
        Ok(problem)
    }

    /// A plan that makes the choices in `fixed` and a few random ones, or `None` if `fixed` is illegal.
    /// `best` completes a partial plan.
    pub fn random_plan(self, fixed: &Plan, best: impl Fn(Plan) -> Result<Plan>) -> Result<Option<Plan>> {
        Planner { own: fixed, best: Box::new(best) }.random(self.kind_and_seed().1)
    }

    fn kind_and_seed(self) -> (&'static str, u64) {
        match self {
            Self::Random(seed) => ("random", seed),
            Self::Ragged(seed) => ("ragged", seed),
            Self::Epilogue(seed) => ("epilogue", seed),
            Self::Quantized(seed) => ("quantized", seed),
        }
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, seed) = self.kind_and_seed();
        write!(f, "{kind} {seed}")
    }
}

impl FromStr for Sample {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let seed = text.rsplit(' ').next().and_then(|seed| seed.parse().ok());
        let kinds = [Self::Random, Self::Ragged, Self::Epilogue, Self::Quantized];
        let found =
            seed.and_then(|seed| kinds.map(|kind| kind(seed)).into_iter().find(|it| it.to_string() == text));
        found.ok_or_else(|| error!(Invalid, "no sample is called {text:?}"))
    }
}
