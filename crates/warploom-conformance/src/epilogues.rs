//! Random expressions, with gating, further outputs, reductions, address maps and gathered rows.

use std::fmt;

use warploom::DType::{self, *};
use warploom::{Device, Error, Expr, Matmul, Plan, Result, Tensor, TensorView};
use warploom_core::expression::random::Vocabulary;
use warploom_core::random::Random;
use warploom_core::{Problem, ensure, error};

use crate::hard::Lines;
use crate::operand::{Operand, Values};
use crate::{Scale, Suite};

const TYPES: &[DType] = &[BF16, BF16, BF16, BF16, F16, F16, F32, F32, TF32, F64, E4M3, I8, I8, U8];

/// An address map as text, and as a function of batch, row, column, M and N.
type Map = (&'static str, fn([i64; 5]) -> Option<i64>);

const MAPS: [Map; 3] = [
    ("(batch * n + column) * m + row", |[batch, row, column, m, n]| Some((batch * n + column) * m + row)),
    ("(batch * m + row) * n + column, column <= row", |[batch, row, column, m, n]| {
        (column <= row).then_some((batch * m + row) * n + column)
    }),
    // This one runs off both ends.
    ("((batch + 1) * m - row) * n * 2 + column - 3 * n", |[batch, row, column, m, n]| {
        Some(((batch + 1) * m - row) * n * 2 + column - 3 * n)
    }),
];

pub(crate) struct Fused {
    /// A, B, and then the others by name.
    inputs: Vec<(&'static str, Operand)>,
    text: String,
    /// The batch's size, M, and the output's columns.
    sizes: [usize; 3],
    interleaved: bool,
    map: Option<Map>,
    core_limit: Option<u32>,
    seed: u64,
}

impl Fused {
    pub(crate) fn new(scale: Scale, seed: u64) -> Self {
        Self::among(TYPES, 0, scale, seed)
    }

    /// A product of f32 that is long enough for planes, in which a few of A's rows are sparse.
    pub(crate) fn in_f32(scale: Scale, seed: u64) -> Self {
        let mut fused = Self::among(&[F32], 128, scale, seed);
        fused.inputs[0].1.values = Values::Lines(Lines::with_sparse_rows(seed));
        fused
    }

    /// A product of one of `types`, whose K is above `least_k`.
    fn among(types: &[DType], least_k: usize, scale: Scale, seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let dtype = random.pick(types);
        let integers = !dtype.is_float() && random.below(3) > 0;
        let batch = random.pick::<&[usize]>(&[&[], &[], &[], &[2]]);
        let most = if scale == Scale::Full { 700 } else { 150 };
        let size = |random: &mut Random| {
            1 + {
                let end = random.pick(&[4, 40, most]);
                random.below(end) as usize
            }
        };
        // Multiples of 8 suit the fastest loaders.
        let step = random.pick(&[1, 8, 8]);
        let [m, n, k] = [
            size(random),
            size(random).next_multiple_of(step),
            least_k + size(random).next_multiple_of(step),
        ];
        let values = random.pick::<fn(u64) -> Values>(&[Values::Integers, Values::Integers, Values::Normals]);
        let tensor = |random: &mut Random, dtype, shape: [usize; 2]| {
            let batch = random.pick(&[batch, &[]]);
            let mut operand = Operand::dense(dtype, &[batch, &shape].concat(), values(random.bits()));
            if random.below(2) == 0 {
                operand.strides[batch.len()..].copy_from_slice(&[1, shape[0] as isize]);
            }
            operand
        };

        let [is_gated, is_separate, interleaved, is_gathered] =
            [3, 3, 2, 6].map(|odds| random.below(odds) == 0);
        let halves = if is_gated && !is_separate { 2 } else { 1 };
        let a = Operand::dense(dtype, &[batch, &[if is_gathered { 4 } else { m }, k]].concat(), values(seed));
        let mut inputs = vec![("a", a), ("b", tensor(random, dtype, [k, halves * n]))];
        if is_gated && is_separate {
            inputs.push(("up", Operand { values: values(random.bits()), ..inputs[1].1.clone() }));
        }
        if is_gathered {
            // Some of these are negative, and some too large.
            inputs.push(("rows", Operand::dense(random.pick(&[I32, I64, I8]), &[m], Values::Integers(seed))));
        }
        let types = if integers { [I8, U8, I32, I64] } else { [F32, BF16, dtype, I32] };
        for (name, shape) in [("x", [m, n]), ("y", [m, 1]), ("z", [1, n]), ("wide", [1, 2 * n])] {
            let dtype = random.pick(&types);
            inputs.push((name, tensor(random, dtype, shape)));
        }

        let gated = ["(relu(gate) * up)", "(gate(acc + wide) - 2 * up(acc * wide))", "swiglu(acc + wide)"];
        let sums = if is_gated { &gated[..3 - usize::from(integers)] } else { &["acc"] };
        let vocabulary =
            Vocabulary { sums, names: &["x", "y", "z", "m", "scale"][..5 - usize::from(integers)], integers };
        let depth = 1 + random.below(3) as u32;
        let mut text = vocabulary.expression(random, depth);
        let map = (random.below(5) == 0).then(|| random.pick(&MAPS));
        text = format!("{}({text})", random.pick(&["", "", "f32", "f16"]));
        text = map.map_or(text.clone(), |(map, _)| format!("scatter({text}, {map})"));
        for _ in 0..random.pick(&[0, 0, 1, 2]) {
            let reduction = format!(
                "{}_{}",
                random.pick(&["row", "column", "total"]),
                random.pick(&["sum", "max", "absmax"])
            );
            let function = random.pick(&[&reduction, &reduction, &reduction, "f32", "bf16", "i8"]);
            text = format!("{text}, {function}({})", vocabulary.expression(random, 1));
        }
        let core_limit = (random.below(2) == 0).then(|| 1 + random.below(4) as u32);
        let sizes = [batch.iter().product(), m, n];
        Self { inputs, text, sizes, interleaved: interleaved && halves == 2, map, core_limit, seed }
    }

    fn matmul<'a>(&self, buffers: &'a [Tensor]) -> Result<Matmul<'a>> {
        let views = self.inputs.iter().zip(buffers).map(|((_, operand), buffer)| operand.view(buffer));
        let views = views.collect::<Result<Vec<_>>>()?;
        let mut matmul = Matmul::new(views[0], views[1]).epilogue(self.text.parse::<Expr>()?);
        for (&(name, _), &view) in self.inputs.iter().zip(&views).skip(2) {
            matmul = match name {
                "up" => matmul.up(view),
                "rows" => matmul.gather_rows(view),
                _ => matmul.operand(name, view),
            };
        }
        let [_, m, n] = self.sizes.map(|size| size as i64);
        let matmul =
            matmul.integer("m", m).integer("n", n).scalar("scale", 0.37).interleaved(self.interleaved);
        Ok(self.core_limit.into_iter().fold(matmul, Matmul::core_limit))
    }

    /// The product as the planner sees it.
    pub(crate) fn problem(&self) -> Result<Problem> {
        let buffers = self.inputs.iter().map(|(_, operand)| operand.buffer()).collect::<Result<Vec<_>>>()?;
        self.matmul(&buffers)?.problem()
    }

    /// Runs the product under one of its legal plans. It gives `None` if the suite's plan excludes it.
    pub(crate) fn verify(&self, suite: &Suite) -> Result<Option<()>> {
        let mut plan = suite.plan.clone();
        self.run_and_check(suite, &mut plan).map_err(|failure| {
            Error::new(failure.kind(), format!("{failure}\n    product: {self}\n    plan: {plan}"))
        })
    }

    fn run_and_check(&self, suite: &Suite, plan: &mut Plan) -> Result<Option<()>> {
        let on_host = self.inputs.iter().map(|(_, operand)| operand.buffer()).collect::<Result<Vec<_>>>()?;
        let copy = |buffers: &[Tensor], device: &Device| {
            buffers.iter().map(|buffer| buffer.to_device(device)).collect::<Result<Vec<_>>>()
        };
        let on_device = copy(&on_host, &suite.device)?;
        let matmul = self.matmul(&on_device)?;
        let Some(drawn) = suite.draw_plan(&matmul, self.seed)? else { return Ok(None) };
        *plan = drawn;
        let matmul = matmul.plan(plan.clone());

        let dirty = |output: TensorView| Operand::dense(output.dtype(), output.shape(), Values::Poison);
        let outputs: Vec<_> = matmul.outputs()?.into_iter().map(dirty).collect();
        let before = outputs.iter().map(Operand::buffer).collect::<Result<Vec<_>>>()?;
        let run = |matmul: &Matmul| {
            let mut buffers = copy(&before, &suite.device)?;
            let views = outputs.iter().zip(&mut buffers).map(|(output, buffer)| output.view_mut(buffer));
            matmul.run_all_into(views.collect::<Result<Vec<_>>>()?)?;
            copy(&buffers, &Device::cpu())
        };
        let after = run(&matmul)?;
        if let Some(again) = suite.again(&matmul) {
            for (first, second) in after.iter().zip(run(&again)?) {
                ensure!(
                    first.as_bytes()? == second.as_bytes()?,
                    Internal,
                    "the same call gave other bits the next time"
                );
            }
        }
        let views = outputs
            .iter()
            .zip(&after)
            .map(|(output, buffer)| output.view(buffer))
            .collect::<Result<Vec<_>>>()?;
        suite.check(&self.matmul(&on_host)?, views.clone())?;
        self.check_holes(outputs[0].view(&before[0])?, views[0])?;
        outputs.iter().zip(after).try_for_each(|(output, buffer)| output.check_surroundings(buffer)).map(Some)
    }

    /// Fails if an element that the address map does not reach has changed.
    fn check_holes(&self, before: TensorView, after: TensorView) -> Result<()> {
        let (Some((_, map)), [batch, m, n]) = (self.map, self.sizes.map(|size| size as i64)) else {
            return Ok(());
        };
        let (size, mut expected, after) =
            (before.dtype().bytes() as usize, before.to_bytes()?, after.to_bytes()?);
        let offsets =
            (0..batch * m * n).filter_map(|index| map([index / n / m, index / n % m, index % n, m, n]));
        for offset in offsets.filter(|offset| (0..batch * m * n).contains(offset)) {
            let place = offset as usize * size..(offset as usize + 1) * size;
            expected[place.clone()].copy_from_slice(&after[place]);
        }
        let stray = expected.iter().zip(&after).position(|(expected, got)| expected != got);
        stray.map_or(Ok(()), |byte| {
            Err(error!(Internal, "element {} is no offset of the map, but was written", byte / size))
        })
    }
}

impl fmt::Display for Fused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.text)?;
        self.inputs.iter().try_for_each(|(name, operand)| write!(f, "; {name} {operand}"))?;
        if self.interleaved {
            write!(f, "; interleaved")?;
        }
        self.core_limit.map_or(Ok(()), |count| write!(f, "; at most {count} SMs"))
    }
}
