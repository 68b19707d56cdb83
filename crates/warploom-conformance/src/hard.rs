//! f32 operands that are hard on a product in f16 planes, made to get past its guard if anything can.

use warploom::DType::F32;
use warploom_core::random::Random;

use crate::case::Case;
use crate::operand::{Operand, Values};
use crate::{Scale, Suite};

/// What a row of A or a column of B holds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Ordinary,
    Positive,
    /// Exponents that are spread over this many binades.
    Spread(u32),
    /// Ordinary at every second step of K, from the given one, and 2 to this power times as large at the others.
    Alternating(usize, i32),
    /// Ordinary in the first or the second half of K, and zero in the other. Both halves have the middle step.
    Half(usize),
    /// About this many ordinary elements among zeros.
    Sparse(u64),
    /// Whole numbers of up to this many bits.
    Whole(u32),
    /// Ones, but for one whole number that needs all of f32's bits.
    OneWide,
    /// Positive numbers whose last bit two planes drop, and whose low plane is as large as it can be.
    Dropped,
    /// Ordinary, but for one element.
    With(f64),
}

const KINDS: &[Kind] = {
    use Kind::*;
    &[
        Ordinary,
        Positive,
        Spread(20),
        Spread(40),
        Spread(100),
        Alternating(0, -26),
        Alternating(1, -26),
        Alternating(0, -34),
        Alternating(1, -34),
        Alternating(0, -100),
        Alternating(1, -100),
        Alternating(0, -999),
        Alternating(1, -999),
        Half(0),
        Half(1),
        Sparse(0),
        Sparse(1),
        Sparse(32),
        Whole(1),
        Whole(8),
        Whole(12),
        Whole(24),
        OneWide,
        Dropped,
        With(1e9),
        With(f64::INFINITY),
        With(f64::NAN),
    ]
};

/// A batch of matrices whose rows or columns are each of one of two kinds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lines {
    pub(crate) usual: Kind,
    /// The kind of about one in `odds`.
    pub(crate) rare: Kind,
    pub(crate) odds: u64,
    /// The power of two by which every element is multiplied.
    pub(crate) exponent: i32,
    pub(crate) are_columns: bool,
    pub(crate) seed: u64,
}

impl Lines {
    /// Ordinary rows, with a few sparse ones whose tiles are repaired.
    pub(crate) fn with_sparse_rows(seed: u64) -> Self {
        Self {
            usual: Kind::Ordinary,
            rare: Kind::Sparse(4),
            odds: 100,
            exponent: 0,
            are_columns: false,
            seed,
        }
    }

    /// The element at row-major `index` of matrices of `shape`.
    pub(crate) fn element(&self, index: usize, [rows, columns]: [usize; 2]) -> f64 {
        let (matrix, row, column) = (index / (rows * columns), index / columns % rows, index % columns);
        let (line, step, k) = if self.are_columns { (column, row, rows) } else { (row, column, columns) };
        let mut of_line = Random::new(self.seed ^ (matrix << 20 | line) as u64);
        let kind = if of_line.below(self.odds) == 0 { self.rare } else { self.usual };
        let (is_special, mut random) =
            (of_line.below(k as u64) == step as u64, Random::new(of_line.bits() ^ step as u64));
        let positive = 1.0 + random.below(1 << 23) as f64 / f64::from(1 << 23);
        let ordinary = positive * random.pick(&[-1.0, -0.5, 0.25, 1.0]);
        let only_if = |condition: bool| if condition { ordinary } else { 0.0 };
        let value = match kind {
            Kind::Ordinary => ordinary,
            Kind::Positive => positive,
            Kind::Spread(binades) => ordinary / 2_f64.powi(random.below(binades.into()) as i32),
            Kind::Alternating(first, power) => {
                ordinary * 2_f64.powi(if step % 2 == first { 0 } else { power })
            }
            Kind::Half(half) => only_if(step == k / 2 || usize::from(step > k / 2) == half),
            Kind::Sparse(count) => only_if(random.below(k as u64) < count),
            Kind::Whole(bits) => random.below(2 << bits) as f64 - f64::from(1 << bits),
            Kind::OneWide if is_special => f64::from((1 << 23) - 1025),
            Kind::OneWide => (step % 2) as f64,
            Kind::Dropped => 1.0 + 2_f64.powi(-11) - 2_f64.powi(-23),
            Kind::With(special) if is_special => special,
            Kind::With(_) => ordinary,
        };
        value * 2_f64.powi(self.exponent)
    }
}

/// The product that belongs to `seed`, under the plan of `suite`. Half have so few elements that no neighbour's
/// failure has one repaired.
pub(crate) fn case(suite: &Suite, seed: u64) -> Case {
    let random = &mut Random::new(seed);
    let (wide, long) = if suite.scale == Scale::Full { (400, 4000) } else { (70, 800) };
    let most = random.pick(&[2, wide]);
    let [m, n, k] = [(0, 1, most), (1, 1, most), (2, 128, random.pick(&[1, long / 8, long]))]
        .map(|(axis, least, more)| least + random.below(more) as usize + suite.growth[axis]);
    // From subnormals up to the largest finite numbers, in pairs whose products may be finite.
    let exponents =
        random.pick(&[[0, 0], [0, 0], [0, 0], [-140, 120], [126, -140], [-60, -70], [126, -10], [60, 55]]);
    let mut operand = |shape: [usize; 2], side: usize| {
        let (usual, rare, odds) = (random.pick(KINDS), random.pick(KINDS), random.pick(&[2, 50, u64::MAX]));
        let lines = Lines {
            usual,
            rare,
            odds,
            exponent: exponents[side],
            are_columns: side == 1,
            seed: random.bits(),
        };
        let mut operand = Operand::dense(F32, &shape, Values::Lines(lines));
        if random.below(2) == 0 {
            operand.strides = vec![1, shape[0] as isize];
        }
        operand
    };
    let case =
        Case::new(operand([m, k], 0), operand([k, n], 1), Operand::dense(F32, &[m, n], Values::Poison));
    Case { plan: suite.plan.clone(), ..case }
}
