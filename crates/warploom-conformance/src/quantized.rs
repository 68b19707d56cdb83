//! Products with a quantised weight, with scales, or in groups.

use std::fmt;

use warploom::DType::{self, *};
use warploom::{
    Device, Expr, Matmul, Plan, Quantization, QuantizedView, QuantizedWeight, Result, Tensor, TensorView,
};
use warploom_core::random::Random;
use warploom_core::{Groups, Problem, ensure};

use crate::operand::{Operand, Values, numbers};
use crate::{Scale, Suite};

#[derive(Clone)]
pub(crate) struct Quantized {
    /// A, B, and then the others by name.
    pub(crate) inputs: Vec<(&'static str, Operand)>,
    /// What B and a separate up weight, which are then `[.., N, K]`, are turned into.
    pub(crate) format: Option<Quantization>,
    /// Whether the codes meet A's columns in another order.
    pub(crate) is_shuffled: bool,
    /// The type to which A may be rounded.
    pub(crate) activations: Option<DType>,
    pub(crate) ends: Option<Vec<i32>>,
    epilogue: &'static str,
    interleaved: bool,
    constant_weight: bool,
    pub(crate) core_limit: Option<u32>,
    /// Chooses among the legal plans.
    seed: u64,
}

/// A case's data on one device.
struct Data {
    buffers: Vec<Tensor>,
    weights: Vec<QuantizedWeight>,
    ends: Option<Tensor>,
}

impl Quantized {
    pub(crate) fn of(inputs: Vec<(&'static str, Operand)>) -> Self {
        Self {
            inputs,
            format: None,
            is_shuffled: false,
            activations: None,
            ends: None,
            epilogue: "f32(acc)",
            interleaved: false,
            constant_weight: false,
            core_limit: None,
            seed: 0,
        }
    }

    /// By its remainder after dividing by 3, a seed gives a quantised weight, scales, or groups of any kind.
    pub(crate) fn random(suite: &Suite, seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let kind = if seed % 3 == 2 { random.pick(&[0, 1, 2, 2]) } else { seed % 3 };
        let most = if suite.scale == Scale::Full { 900 } else { 200 };
        let step = random.pick(&[1, 16, 64, 128]);
        let [m, n, k] = [(0, 4, 1), (1, 40, step), (2, most, step)].map(|(axis, least, step)| {
            let end = random.pick(&[least, 40, most, most]);
            (1 + random.below(end) as usize + suite.growth[axis]).next_multiple_of(step)
        });
        let ends = (seed % 3 == 2).then(|| random_ends(random, m));
        let batch = ends
            .as_ref()
            .map_or(random.pick::<&[usize]>(&[&[], &[], &[], &[2]]).to_vec(), |it| vec![it.len()]);
        let [is_gated, is_separate, interleaved, is_gathered] =
            [3, 3, 2, 6].map(|odds| random.below(odds) == 0);
        let (halves, weights) =
            [(1, 1), (2, 1), (1, 2)][usize::from(is_gated) * (1 + usize::from(is_separate))];
        let interleaved = interleaved && halves == 2;
        let rows = if is_gathered { 4 } else { m };
        let (a_batch, b_batch) = match ends {
            Some(_) => (&[][..], &batch[..]),
            None => (&batch[..], random.pick(&[&batch[..], &[]])),
        };
        // Most have the layout of a linear layer, which the fastest loaders take.
        let tensor = |random: &mut Random, dtype, batch: &[usize], shape: [usize; 2], odds_of_columns| {
            let mut operand =
                Operand::dense(dtype, &[batch, &shape].concat(), Values::Normals(random.bits()));
            if random.below(6) < odds_of_columns {
                operand.strides[batch.len()..].copy_from_slice(&[1, shape[0] as isize]);
            }
            operand
        };

        let types = match kind {
            0 => [[BF16; 2], [BF16; 2], [BF16; 2], [F16; 2], [F32, BF16], [BF16, F16], [F16, F32]].to_vec(),
            1 => [[E4M3; 2], [E4M3; 2], [E4M3; 2], [E5M2; 2], [E5M2, E4M3], [I8; 2]].to_vec(),
            _ => [BF16, BF16, BF16, F16, F32, I8].map(|dtype| [dtype; 2]).to_vec(),
        };
        let [a, b] = random.pick(&types);
        let a = tensor(random, a, a_batch, [rows, k], 1);
        let b = match kind {
            0 => tensor(random, b, b_batch, [halves * n, k], 0),
            _ => tensor(random, b, b_batch, [k, halves * n], 5),
        };
        let mut case = Self { seed, interleaved, ..Self::of(vec![("a", a), ("b", b.clone())]) };
        case.inputs.extend((weights == 2).then_some(("up", Operand { values: Values::Normals(seed), ..b })));
        // Some of these are negative, and some too large.
        case.inputs.extend(is_gathered.then(|| ("rows", Operand::dense(I32, &[m], Values::Integers(seed)))));
        if kind == 0 {
            case.format = Some(random_format(random));
            case.is_shuffled = weights == 1 && random.below(8) == 0;
        } else if kind == 1 {
            let (steps, columns) = (k.div_ceil(128), halves * n * weights);
            let blocks = if halves == 2 && (interleaved || n % 128 != 0) {
                columns
            } else {
                n.div_ceil(128) * columns / n
            };
            let usual = [[rows, steps], [steps, blocks]];
            let rare = [
                random.pick(&[[rows.div_ceil(128), steps], [1, 1]]),
                random.pick(&[[steps, columns], usual[1]]),
            ];
            let [of_a, of_b] =
                random.pick(&[usual, usual, usual, rare, [[rows, 1], [1, columns]], [[1; 2]; 2]]);
            case.inputs.push(("scale_a", tensor(random, F32, a_batch, of_a, 3)));
            case.inputs.push(("scale_b", tensor(random, F32, b_batch, of_b, 3)));
        }
        case.inputs.push(("bias", tensor(random, BF16, b_batch, [1, halves * weights * n], 0)));
        case.inputs.push(("x", tensor(random, F32, a_batch, [m, 1], 0)));
        case.epilogue = match is_gated {
            true => random.pick(&["swiglu(acc)", "swiglu(acc + bias)", "f32(gate - 2 * up)"]),
            false => {
                random.pick(&["acc", "acc", "f32(acc)", "gelu(acc + bias)", "f32(acc * x + row - batch)"])
            }
        };
        let core_limit = (random.below(2) == 0).then(|| 1 + random.below(4) as u32);
        Self { ends, core_limit, constant_weight: random.below(2) == 0, ..case }
    }

    fn on_host(&self) -> Result<Data> {
        let buffers = self.inputs.iter().map(|(_, operand)| operand.buffer()).collect::<Result<Vec<_>>>()?;
        let mut weights = Vec::new();
        for ((name, operand), buffer) in self.inputs.iter().zip(&buffers) {
            if let (Some(format), "b" | "up") = (self.format, *name) {
                let weight = QuantizedWeight::new(operand.view(buffer)?, format)?;
                weights.push(if self.is_shuffled { shuffled(&weight)? } else { weight });
            }
        }
        let ends = self.ends.as_ref().map(|ends| Tensor::from_slice(&Device::cpu(), ends, [ends.len()]));
        Ok(Data { buffers, weights, ends: ends.transpose()? })
    }

    fn matmul<'a>(&self, Data { buffers, weights, ends }: &'a Data) -> Result<Matmul<'a>> {
        let views = self.inputs.iter().zip(buffers).map(|((_, operand), buffer)| operand.view(buffer));
        let views = views.collect::<Result<Vec<_>>>()?;
        let mut matmul =
            weights.first().map_or(Matmul::new(views[0], views[1]), |b| Matmul::quantized(views[0], b));
        for (index, (&(name, _), &view)) in self.inputs.iter().zip(&views).enumerate().skip(2) {
            matmul = match name {
                "up" if self.format.is_some() => matmul.up_quantized(&weights[1]),
                "up" => matmul.up(view),
                "rows" => matmul.gather_rows(view),
                "scale_a" => matmul.scales(view, views[index + 1]),
                "scale_b" => matmul,
                _ => matmul.operand(name, view),
            };
        }
        let matmul = matmul.epilogue(self.epilogue.parse::<Expr>()?).interleaved(self.interleaved);
        let matmul = ends.iter().fold(matmul.constant_weight(self.constant_weight), Matmul::groups);
        let matmul = self.activations.into_iter().fold(matmul, Matmul::activations);
        Ok(self.core_limit.into_iter().fold(matmul, Matmul::core_limit))
    }

    /// The product as the planner sees it.
    pub(crate) fn problem(&self) -> Result<Problem> {
        self.matmul(&self.on_host()?)?.problem()
    }

    /// Runs the product under one of its legal plans, holds it to the reference's bound, and returns the rows that
    /// it computed. There are none if the suite's plan excludes it.
    pub(crate) fn verify(&self, suite: &Suite) -> Result<Vec<f64>> {
        self.verify_if_planned(suite).map(|ran| ran.map(|(_, rows)| rows).unwrap_or_default())
    }

    /// As [`verify`](Self::verify), but with the plan, and `None` if the suite's plan excludes the product.
    pub(crate) fn verify_if_planned(&self, suite: &Suite) -> Result<Option<(Plan, Vec<f64>)>> {
        suite.blaming(self, |plan| self.run_and_check(suite, plan))
    }

    fn run_and_check(&self, suite: &Suite, plan: &mut Plan) -> Result<Option<Vec<f64>>> {
        let (on_host, device) = (self.on_host()?, &suite.device);
        let on_device = Data {
            buffers: on_host.buffers.iter().map(|it| it.to_device(device)).collect::<Result<_>>()?,
            weights: on_host.weights.iter().map(|it| it.to_device(device)).collect::<Result<_>>()?,
            ends: on_host.ends.as_ref().map(|it| it.to_device(device)).transpose()?,
        };
        let matmul = self.matmul(&on_device)?;
        let Some(drawn) = suite.draw_plan(&matmul, self.seed)? else { return Ok(None) };
        *plan = drawn;
        let matmul = matmul.plan(plan.clone());
        let output = Operand::dense(matmul.output_dtype(), &matmul.output_shape()?, Values::Poison);
        let before = output.buffer()?;
        let run = |matmul: &Matmul| {
            let mut buffer = before.to_device(device)?;
            matmul.run_into(output.view_mut(&mut buffer)?)?;
            buffer.to_device(&Device::cpu())
        };
        let after = run(&matmul)?;
        let again = suite.again(&matmul).map(|again| run(&again)?.to_bytes()).transpose()?;
        let is_steady = again.is_none_or(|again| after.as_bytes().is_ok_and(|first| *first == again));
        ensure!(is_steady, Internal, "the same call gave other bits the next time");
        let mut result = output.view(&after)?;
        suite.check(&self.matmul(&on_host)?, [result])?;
        if let Some(ends) = &self.ends {
            let m = output.shape[0];
            let last = Groups::rows(ends.iter().map(|&end| end.into()), m as u64)
                .last()
                .map_or(0, |it| it.end as usize);
            let [was, is] = [output.view(&before)?, result].map(|all| all.narrow(0, last..m)?.to_bytes());
            ensure!(was? == is?, Internal, "a row from {last} on is in no group, but was written");
            result = result.narrow(0, 0..last)?;
        }
        let computed = numbers(result)?;
        output.check_surroundings(after).map(|()| Some(computed))
    }
}

pub(crate) fn random_format(random: &mut Random) -> Quantization {
    let integers = random.pick(&[Quantization::INT4, Quantization::INT4, Quantization::INT8]);
    let integers = integers.zero_points(random.below(2) == 0);
    let sized = [32, 64, 128, 128, 128].map(|size| integers.group_size(size));
    random.pick(&[&sized[..], &[integers.whole_rows(), Quantization::MXFP4, Quantization::FP8]].concat())
}

/// Most are sound, with empty and tiny groups among them. The rest decrease, or overrun both ways.
pub(crate) fn random_ends(random: &mut Random, m: usize) -> Vec<i32> {
    let (count, m) = (random.pick(&[1, 2, 3, 5, 8, 8, 40]), m as i32);
    let mut ends: Vec<_> = (0..count).map(|_| random.below(m as u64 + 1) as i32).collect();
    if random.below(5) > 0 {
        ends[0] = random.pick(&[m, m, ends[0]]);
        ends.sort_unstable();
    } else {
        ends[random.below(count) as usize] = random.pick(&[-1, i32::MIN, m + 1, i32::MAX]);
    }
    ends
}

/// The codes of `weight`, meeting A's columns from the middle backwards and round again.
fn shuffled(weight: &QuantizedWeight) -> Result<QuantizedWeight> {
    let (cpu, k) = (Device::cpu(), weight.shape()[weight.shape().len() - 1]);
    let mut data = weight.view().data().to_bytes()?;
    data.extend((0..k).flat_map(|step| (((k + k / 2 - step) % k) as i32).to_ne_bytes()));
    data.resize(data.len().next_multiple_of(128), 0);
    let description = format!("{} order", weight.view().description());
    QuantizedView::from_data(&description, TensorView::from_slice(&data, [data.len()])?)?.to_device(&cpu)
}

impl fmt::Display for Quantized {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.epilogue)?;
        self.inputs.iter().try_for_each(|(name, operand)| write!(f, "; {name} {operand}"))?;
        let options = [
            self.format.map(|format| format!("{format:?}")),
            self.activations.map(|dtype| format!("activations {dtype}")),
            self.is_shuffled.then(|| "activation order".to_owned()),
            self.ends.as_ref().map(|ends| format!("ends {ends:?}")),
            self.interleaved.then(|| "interleaved".to_owned()),
            self.constant_weight.then(|| "constant weight".to_owned()),
            self.core_limit.map(|count| format!("at most {count} SMs")),
        ];
        options.iter().flatten().try_for_each(|option| write!(f, "; {option}"))
    }
}
