//! Random products: shapes, strides, misalignment, types and epilogues.

use warploom::DType::{self, *};
use warploom::{Activation, Plan};
use warploom_core::random::Random;

use crate::case::Case;
use crate::operand::{Operand, Values};
use crate::{Scale, Suite};

/// The 16-bit types come more often, since they have the most plans.
const TYPES: &[DType] =
    &[BF16, BF16, BF16, BF16, F16, F16, F16, F32, F32, F32, TF32, F64, E4M3, E5M2, I8, I8, U8, I32, U32, I64];

/// The product that belongs to `seed`, with the suite's partial plan.
pub(crate) fn case(suite: &Suite, seed: u64) -> Case {
    Generator::new(suite, seed).case()
}

/// What successive seeds of [`ragged`] give: any product, and then ones of these types that suit the fastest loaders.
pub(crate) const TIDY_TYPES: [Option<DType>; 4] = [None, Some(BF16), Some(F16), Some(F32)];

/// A product that is large enough for any part to show a fault.
pub(crate) fn ragged(suite: &Suite, seed: u64) -> Case {
    let kinds = TIDY_TYPES.len() as u64;
    let (generator, tidy) = (Generator::new(suite, seed / kinds), TIDY_TYPES[(seed % kinds) as usize]);
    let is_tidy = generator.is_tidy || tidy.is_some();
    Generator { growth: [16, 16, 48], only_type: tidy, is_tidy, ..generator }.case()
}

struct Generator {
    random: Random,
    scale: Scale,
    has_i64: bool,
    /// Pitches and pointers suit the fastest loaders, though the sizes are ragged.
    is_tidy: bool,
    is_exact: bool,
    /// The type of both operands and the output, in a product that has an addend and makes no demand on the plan.
    only_type: Option<DType>,
    /// Added to each of M, N and K that is above 1.
    growth: [usize; 3],
    plan: Plan,
}

impl Generator {
    fn new(suite: &Suite, seed: u64) -> Self {
        let mut random = Random::new(seed);
        Self {
            is_tidy: random.below(3) > 0,
            is_exact: random.below(4) > 0,
            random,
            scale: suite.scale,
            has_i64: suite.device.is_cpu(),
            only_type: None,
            growth: suite.growth,
            plan: suite.plan.clone(),
        }
    }

    fn case(&mut self) -> Case {
        let (left, right) = self.operand_types();
        let batch: Vec<_> =
            (0..self.random.pick(&[0, 0, 0, 0, 0, 1, 1, 2])).map(|_| self.between(1, 3)).collect();
        let sizes = self.sizes(batch.iter().product());
        let [m, n, k] =
            [0, 1, 2].map(|axis| sizes[axis] + if sizes[axis] > 1 { self.growth[axis] } else { 0 });
        let (a_batch, b_batch) = (self.broadcast(&batch), self.broadcast(&batch));
        let a_shape = if self.one_in(24) { vec![k] } else { [&a_batch[..], &[m, k]].concat() };
        let b_shape = if self.one_in(24) { vec![k] } else { [&b_batch[..], &[k, n]].concat() };
        let shape = product_shape(&a_shape, &b_shape);

        let compute = left.promote(right);
        let output = if self.one_in(3) { self.any_type() } else { compute.output_type() };
        let output = Operand { values: Values::Poison, ..self.operand(output, &shape) };
        let mut case = Case::new(self.input(left, &a_shape), self.input(right, &b_shape), output);
        self.add_epilogue(&mut case);
        case.plan = self.plan.clone();
        case.batch_invariant = self.one_in(10) && self.only_type.is_none();
        case.constant_weight = self.one_in(5);
        // Few SMs make a persistent kernel take many tiles each, even of a small product.
        case.core_limit = self.one_in(2).then(|| self.between(1, 4) as u32);
        case
    }

    fn add_epilogue(&mut self, case: &mut Case) {
        let shape = case.output.shape.clone();
        let extra = |generator: &mut Self, shape: &[usize]| {
            let dtype = if generator.one_in(3) { generator.any_type() } else { case.output.dtype };
            generator.input(dtype, shape)
        };
        let bias_shape =
            if self.one_in(4) { self.broadcast(&shape) } else { shape.last().into_iter().copied().collect() };
        case.bias = self.one_in(2).then(|| extra(self, &bias_shape));
        let addend_shape = if self.one_in(3) { self.broadcast(&shape) } else { shape };
        case.addend = self.one_in(5).then(|| extra(self, &addend_shape));
        if self.only_type.is_some() || case.addend.is_none() && self.one_in(6) {
            (case.addend, case.adds_in_place, case.output.values) = (None, true, self.values());
        }
        case.alpha = self.random.pick(&[1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 2.0, 2.0, -1.0, 0.5, 0.25]);
        if case.addend.is_some() || case.adds_in_place {
            case.beta = self.random.pick(&[1.0, 1.0, 3.0, -0.5, 0.0]);
        }
        case.activation = self.one_in(3).then(|| self.random.pick(Activation::UNGATED));
    }

    fn operand_types(&mut self) -> (DType, DType) {
        if let Some(dtype) = self.only_type {
            return (dtype, dtype);
        }
        loop {
            let left = self.random.pick(TYPES);
            let right = if self.one_in(10) { self.random.pick(TYPES) } else { left };
            if self.has_i64 || ![left, right, left.promote(right)].contains(&I64) {
                return (left, right);
            }
        }
    }

    fn any_type(&mut self) -> DType {
        self.operand_types().0
    }

    /// M, N and K: often one of them long, and rarely one of them zero.
    fn sizes(&mut self, batch_count: usize) -> [usize; 3] {
        let (usual, long, most_work) = match self.scale {
            Scale::Small => (80, 300, 1 << 20),
            Scale::Full => (600, 4200, 1 << 29),
        };
        loop {
            let mut sizes = [usual; 3].map(|most| self.size(most));
            sizes[self.between(0, 2)] = if self.one_in(40) { 0 } else { self.size(long) };
            let is_plain = self.only_type.is_none() || sizes.iter().all(|&size| size > 1);
            if is_plain && sizes.iter().product::<usize>() * batch_count <= most_work {
                return sizes;
            }
        }
    }

    fn size(&mut self, most: usize) -> usize {
        match self.random.below(8) {
            0 => self.between(1, 3),
            1 => self.between(1, 17),
            2..=4 => {
                let tile = self.random.pick(&[8, 16, 32, 64]);
                tile * self.between(1, most / tile) + self.random.pick(&[0, 1, 1, 1, 2]) - 1
            }
            _ => self.between(1, most),
        }
    }

    /// A shape that broadcasts to `shape`.
    fn broadcast(&mut self, shape: &[usize]) -> Vec<usize> {
        let dropped = if self.one_in(4) { self.between(0, shape.len()) } else { 0 };
        shape[dropped..].iter().map(|&size| if self.one_in(4) { 1 } else { size }).collect()
    }

    fn input(&mut self, dtype: DType, shape: &[usize]) -> Operand {
        let mut operand = self.operand(dtype, shape);
        for stride in &mut operand.strides {
            *stride *= isize::from(self.is_tidy || !self.one_in(16));
        }
        operand
    }

    /// A layout whose elements are distinct.
    fn operand(&mut self, dtype: DType, shape: &[usize]) -> Operand {
        let mut inner_first: Vec<_> = (0..shape.len()).rev().collect();
        if shape.len() >= 2 && self.one_in(3) {
            inner_first.swap(0, 1);
        }
        if shape.len() >= 3 && self.one_in(4) {
            inner_first.swap(1, 2);
        }
        let unit = if self.is_tidy { 16 / dtype.bytes() as usize } else { 1 };
        let (mut strides, mut pitch) =
            (vec![0; shape.len()], if !self.is_tidy && self.one_in(8) { 2 } else { 1 });
        for axis in inner_first {
            strides[axis] = if !self.is_tidy && self.one_in(10) { -(pitch as isize) } else { pitch as isize };
            pitch =
                (pitch * shape[axis].max(1)).next_multiple_of(unit) + unit * self.random.pick(&[0, 0, 1, 3]);
        }
        let shift = unit * self.random.pick(&[0, 0, 0, 1, 2, 3, 4]);
        Operand { dtype, shape: shape.to_vec(), strides, shift, values: self.values() }
    }

    fn values(&mut self) -> Values {
        let seed = self.random.bits();
        if self.is_exact { Values::Integers(seed) } else { Values::Normals(seed) }
    }

    fn one_in(&mut self, count: u64) -> bool {
        self.random.below(count) == 0
    }

    fn between(&mut self, least: usize, most: usize) -> usize {
        least + self.random.below((most - least + 1) as u64) as usize
    }
}

/// NumPy's rule, for shapes that fit.
fn product_shape(a: &[usize], b: &[usize]) -> Vec<usize> {
    let size = |shape: &[usize], from_end: usize| shape.iter().rev().nth(from_end).copied();
    let batch = (2..a.len().max(b.len())).rev().filter_map(|axis| size(a, axis).max(size(b, axis)));
    batch.chain(size(a, 1)).chain(size(b, 0).filter(|_| b.len() > 1)).collect()
}
