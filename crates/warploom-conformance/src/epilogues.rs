//! Random expressions, with gating, partners, indexed operands, further outputs, reductions, address maps and gathered rows.

use std::fmt;

use warploom::DType::{self, *};
use warploom::{Device, Expr, Matmul, Plan, Result, Tensor, TensorView};
use warploom_core::expression::random::Vocabulary;
use warploom_core::random::Random;
use warploom_core::{Problem, ensure, error};

use crate::hard::Lines;
use crate::operand::{Operand, Values};
use crate::{Scale, Suite};

const TYPES: &[DType] = &[BF16, BF16, BF16, BF16, F16, F16, F32, F32, TF32, F64, E4M3, I8, I8, U8];

/// An address map as text, and as a function of batch, row, column, M and N.
type Map = (&'static str, fn([i64; 5]) -> Option<i64>);

const MAPS: [Map; 4] = [
    // Heads of 16 columns, as a cache of keys has them.
    (
        "(column // 16 * 2 * m + batch * m + row) * 16 + column % 16, column >= 16",
        |[batch, row, column, m, _]| {
            (column >= 16).then_some((column / 16 * 2 * m + batch * m + row) * 16 + column % 16)
        },
    ),
    ("(batch * n + column) * m + row", |[batch, row, column, m, n]| Some((batch * n + column) * m + row)),
    ("(batch * m + row) * n + column, column <= row", |[batch, row, column, m, n]| {
        (column <= row).then_some((batch * m + row) * n + column)
    }),
    // This one runs off both ends.
    ("((batch + 1) * m - row) * n * 2 + column - 3 * n", |[batch, row, column, m, n]| {
        Some(((batch + 1) * m - row) * n * 2 + column - 3 * n)
    }),
];

/// Elements of a vector, of a matrix and of a vector of small integers, some of which lie outside them.
const ELEMENTS: [&str; 10] = [
    "vector[column]",
    "vector[row - 2]",
    "vector[column % 24 + 1]",
    "table[row, column % 16]",
    "sum(table[row])",
    "sum(table[places[row] + column // 32])",
    "table[places[row], column // 8 % 2 * 8 + column % 8]",
    "table[column // 6, row + batch]",
    "table[batch, (column < 16) + 20 - column]",
    "places[places[column % 8]]",
];

pub(crate) struct Fused {
    /// A, B, and then the others by name.
    inputs: Vec<(&'static str, Operand)>,
    text: String,
    /// The batch's size, M, and the output's columns.
    sizes: [usize; 3],
    interleaved: bool,
    /// Each result's.
    maps: Vec<Option<Map>>,
    core_limit: Option<u32>,
    seed: u64,
}

impl Fused {
    pub(crate) fn new(suite: &Suite, seed: u64) -> Self {
        Self::among(TYPES, 0, suite, seed)
    }

    /// A product of f32 that is long enough for planes, in which a few of A's rows are sparse.
    pub(crate) fn in_f32(suite: &Suite, seed: u64) -> Self {
        let mut fused = Self::among(&[F32], 128, suite, seed);
        fused.inputs[0].1.values = Values::Lines(Lines::with_sparse_rows(seed));
        fused
    }

    /// A product of one of `types`, whose K is above `least_k`.
    fn among(types: &[DType], least_k: usize, suite: &Suite, seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let dtype = random.pick(types);
        let integers = !dtype.is_float() && random.below(3) > 0;
        let batch = random.pick::<&[usize]>(&[&[], &[], &[], &[2]]);
        let most = if suite.scale == Scale::Full { 700 } else { 150 };
        let size = |random: &mut Random, axis: usize| {
            let end = random.pick(&[4, 40, most]);
            1 + random.below(end) as usize + suite.growth[axis]
        };
        // Multiples of 8 suit the fastest loaders.
        let step = random.pick(&[1, 8, 8]);
        // The columns that partners and heads divide.
        let unit = random.pick(&[1, 1, 1, 1, 2, 8, 32, 64, 64, 128, 128, 40, 48]);
        let [m, n, k] = [
            size(random, 0),
            size(random, 1).next_multiple_of(if unit == 1 { step } else { unit }),
            least_k + size(random, 2).next_multiple_of(step),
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

        let mut table =
            Operand::dense(random.pick(&types), &[random.pick(&[3, m]), 16], values(random.bits()));
        if random.below(4) == 0 {
            table.strides = vec![1, table.shape[0] as isize];
        }
        inputs.push(("table", table));
        inputs.push((
            "vector",
            Operand::dense(random.pick(&types), &[random.pick(&[24, n])], values(random.bits())),
        ));
        inputs.push((
            "places",
            Operand::dense(random.pick(&[I32, I64]), &[m], Values::Integers(random.bits())),
        ));

        let gated = ["(relu(gate) * up)", "(gate(acc + wide) - 2 * up(acc * wide))", "swiglu(acc + wide)"];
        let sums = if is_gated { &gated[..3 - usize::from(integers)] } else { &["acc"] };
        let names = ["x", "y", "z", "m", random.pick(&ELEMENTS), random.pick(&ELEMENTS), "scale"];
        let runs: Vec<_> = (1..=unit as u32).filter(|&run| unit.is_multiple_of(run as usize)).collect();
        let halves_of_runs: Vec<_> = runs.iter().filter(|run| *run % 2 == 0).map(|run| run / 2).collect();
        let distances = match halves_of_runs[..] {
            [.., longest] => {
                let other = random.pick(&halves_of_runs);
                random.pick::<&[u32]>(&[&[], &[longest], &[longest], &[other], &[longest, other]]).to_vec()
            }
            [] => Vec::new(),
        };
        let vocabulary =
            Vocabulary { sums, names: &names[..7 - usize::from(integers)], distances: &distances, integers };
        let count = random.pick(&[1, 1, 2, 3]);
        let result = |number: usize| {
            let depth = if number == 0 { 1 + random.below(3) as u32 } else { 1 };
            let value = vocabulary.expression(random, depth);
            if random.below(8) < if number == 0 { 1 } else { 4 } {
                let fold = random
                    .pick(&["sum", "sum", "max", "min", "absmax", "logsumexp"][..6 - usize::from(integers)]);
                let per = random.pick(&["row", "column", "total", "head"]);
                let head = if per == "head" {
                    format!(", {}", random.pick(&runs).max(random.pick(&runs)))
                } else {
                    String::new()
                };
                return (format!("{per}_{fold}({value}{head})"), None);
            }
            let value = format!(
                "{}({value})",
                random.pick(if number == 0 { &["", "", "f32", "f16"] } else { &["", "f32", "bf16", "i8"] })
            );
            let map = (random.below(4) == 0).then(|| random.pick(&MAPS));
            (map.map_or(value.clone(), |(map, _)| format!("scatter({value}, {map})")), map)
        };
        let (results, maps): (Vec<_>, Vec<_>) = (0..count).map(result).unzip();
        let text = results.join(", ");
        let core_limit = (random.below(2) == 0).then(|| 1 + random.below(4) as u32);
        let sizes = [batch.iter().product(), m, n];
        Self { inputs, text, sizes, interleaved: interleaved && halves == 2, maps, core_limit, seed }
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
    pub(crate) fn verify(&self, suite: &Suite) -> Result<Option<Plan>> {
        suite.blaming(self, |plan| self.run_and_check(suite, plan)).map(|ran| ran.map(|(plan, ())| plan))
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
        for (index, map) in self.maps.iter().enumerate() {
            map.map_or(Ok(()), |map| {
                self.check_holes(map, outputs[index].view(&before[index])?, views[index])
            })?;
        }
        outputs.iter().zip(after).try_for_each(|(output, buffer)| output.check_surroundings(buffer)).map(Some)
    }

    /// Fails if an element that `map` does not reach has changed.
    fn check_holes(&self, (_, map): Map, before: TensorView, after: TensorView) -> Result<()> {
        let [batch, m, n] = self.sizes.map(|size| size as i64);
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
