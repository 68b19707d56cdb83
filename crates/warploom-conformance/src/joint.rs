//! Several weights in one launch, sums of several products, and sums that groups divide.

use std::fmt;

use warploom::DType::{self, *};
use warploom::{Device, Expr, Matmul, Plan, Quantization, QuantizedWeight, Result, Siblings, Tensor};
use warploom::{Target, TensorView};
use warploom_core::ensure;
use warploom_core::random::Random;

use crate::choices::Planner;
use crate::operand::{Operand, Values};
use crate::quantized::{random_ends, random_format};
use crate::{Scale, Suite};

const TYPES: &[DType] = &[BF16, BF16, BF16, BF16, BF16, BF16, F16, F16, F32, F64, E4M3, I8];

const EPILOGUES: &[&str] = &[
    "acc",
    "acc",
    "acc + bias",
    "f32(relu(acc * scale + bias))",
    "acc + residual",
    "acc + residual, row_sum(acc), f32(acc - bias)",
    "acc, column_max(acc)",
    "scatter(acc, (batch * n + column) * m + row)",
];

/// Siblings, each of which is a sum. All share the left factors.
pub(crate) struct Joint {
    /// The left factor of each term.
    inputs: Vec<Operand>,
    members: Vec<Member>,
    /// What each first weight is turned into.
    format: Option<Quantization>,
    /// Where each group along K ends, if there are any.
    k_ends: Option<Vec<i32>>,
    constant_weight: bool,
    core_limit: Option<u32>,
    seed: u64,
}

/// One of the siblings.
struct Member {
    /// For each term its weight as `[N, K]`, and any separate up weight.
    weights: Vec<Vec<Operand>>,
    operands: [(&'static str, Operand); 2],
    epilogue: &'static str,
    sizes: [usize; 2],
}

/// The buffer of each operand, and then of any ends, and each quantised weight, in the order in which [`Joint::products`] takes them.
struct Data(Vec<Tensor>, Vec<QuantizedWeight>);

impl Joint {
    /// Two to four siblings, a few of which are sums too.
    pub(crate) fn siblings(suite: &Suite, seed: u64) -> Self {
        Self::random(suite, seed, 2 + seed as usize % 3, 1 + usize::from(seed % 5 == 4))
    }

    /// One sum of two to four products.
    pub(crate) fn sum(suite: &Suite, seed: u64) -> Self {
        Self::random(suite, seed, 1, 2 + seed as usize % 3)
    }

    /// One product whose groups divide K. Most have the layout of a weight's gradient, with K outermost in both factors.
    pub(crate) fn k_groups(suite: &Suite, seed: u64) -> Self {
        let (mut joint, random) =
            (Self { format: None, ..Self::random(suite, seed, 1, 1) }, &mut Random::new(!seed));
        let factors = joint.inputs.iter_mut().chain(&mut joint.members[0].weights[0]);
        // TMA needs a K of two stages.
        let (is_usual, further) = (random.below(4) > 0, random.pick(&[0, 128, 128, 256]));
        for factor in factors {
            let [rows, k] = *factor.shape.last_chunk().expect("a factor is a matrix");
            let k = k + further;
            let strides =
                if is_usual { vec![1, rows.next_multiple_of(8) as isize] } else { vec![k as isize, 1] };
            (factor.shape, factor.strides) = (vec![rows, k], strides);
        }
        let ends = random_ends(random, joint.inputs[0].shape[1]);
        Self { k_ends: Some(ends.into_iter().take(6).collect()), ..joint }
    }

    fn random(suite: &Suite, seed: u64, siblings: usize, terms: usize) -> Self {
        let random = &mut Random::new(seed ^ siblings as u64);
        let (dtype, most) = (random.pick(TYPES), if suite.scale == Scale::Full { 1200 } else { 200 });
        let format =
            (matches!(dtype, BF16 | F16 | F32) && random.below(4) == 0).then(|| random_format(random));
        // Multiples of 8 suit the fastest loaders, and so does a linear layer's layout.
        let (step, is_mixed, are_by_columns) =
            (random.pick(&[1, 8, 8, 8]), random.below(6) == 0, random.below(4) == 0);
        let size = |random: &mut Random, axis: usize, step: usize| {
            let end = random.pick(&[4, 16, most, most]);
            (1 + random.below(end) as usize + suite.growth[axis]).next_multiple_of(step)
        };
        let (m, batch) = (size(random, 0, 1), random.pick::<&[usize]>(&[&[], &[], &[], &[2]]));
        let values = random.pick::<fn(u64) -> Values>(&[Values::Integers, Values::Normals]);
        let tensor = |random: &mut Random, batch: &[usize], shape: [usize; 2], is_by_columns: bool| {
            let mut operand = Operand::dense(dtype, &[batch, &shape].concat(), values(random.bits()));
            if is_by_columns {
                operand.strides[batch.len()..].copy_from_slice(&[1, shape[0] as isize]);
            }
            operand
        };

        let depths: Vec<_> = (0..terms).map(|_| size(random, 2, step)).collect();
        let inputs = depths.iter().map(|&k| tensor(random, batch, [m, k], false)).collect();
        let member = |_| {
            let (n, own_batch) = (size(random, 1, step), random.pick(&[batch, &[]]));
            let (halves, parts) = random.pick(&[(1, 1), (1, 1), (1, 1), (1, 1), (2, 1), (1, 2)]);
            let term = |&k: &usize| {
                let is_by_columns = if is_mixed { random.below(2) == 0 } else { are_by_columns };
                (0..parts).map(|_| tensor(random, own_batch, [halves * n, k], is_by_columns)).collect()
            };
            let weights = depths.iter().map(term).collect();
            let operands = [("bias", [1, n]), ("residual", [m, n])];
            let operands = operands.map(|(name, shape)| (name, tensor(random, &[], shape, false)));
            let epilogue =
                if halves * parts == 2 { "relu(gate) * up + bias" } else { random.pick(EPILOGUES) };
            Member { weights, operands, epilogue, sizes: [m, n] }
        };
        let members = (0..siblings).map(member).collect();
        let core_limit = (random.below(2) == 0).then(|| 2 + random.below(6) as u32);
        Self {
            inputs,
            members,
            format,
            k_ends: None,
            constant_weight: random.below(2) == 0,
            core_limit,
            seed,
        }
    }

    fn on_host(&self) -> Result<Data> {
        let mut data = Data(self.inputs.iter().map(Operand::buffer).collect::<Result<_>>()?, Vec::new());
        for Member { weights, operands, .. } in &self.members {
            for operand in weights.iter().flatten().chain(operands.iter().map(|(_, operand)| operand)) {
                data.0.push(operand.buffer()?);
            }
            for (weight, format) in weights[0].iter().filter_map(|it| Some((it, self.format?))) {
                data.1.push(QuantizedWeight::new(weight.view(&weight.buffer()?)?, format)?);
            }
        }
        let ends = self.k_ends.as_ref().map(|ends| Tensor::from_slice(&Device::cpu(), ends, [ends.len()]));
        data.0.extend(ends.transpose()?);
        Ok(data)
    }

    fn products<'a>(&self, Data(buffers, quantized): &'a Data) -> Result<Vec<Matmul<'a>>> {
        let k_ends = buffers.last().filter(|_| self.k_ends.is_some());
        let (mut buffers, mut quantized) = (buffers.iter(), quantized.iter());
        let mut view = |operand: &Operand| operand.view(buffers.next().expect("each operand has a buffer"));
        let inputs = self.inputs.iter().map(&mut view).collect::<Result<Vec<_>>>()?;
        let mut products = Vec::new();
        for (Member { weights, operands, epilogue, sizes: [m, n] }, number) in self.members.iter().zip(2..) {
            let mut sum: Option<Matmul> = None;
            for (&x, weights) in inputs.iter().zip(weights) {
                let weights = weights.iter().map(|it| Ok(view(it)?.t())).collect::<Result<Vec<_>>>()?;
                let mut codes = || quantized.next().expect("each first weight was quantised");
                sum = Some(match (sum, self.format, &weights[1..]) {
                    (None, None, ups) => ups.iter().copied().fold(Matmul::new(x, weights[0]), Matmul::up),
                    (None, _, ups) => {
                        ups.iter().fold(Matmul::quantized(x, codes()), |it, _| it.up_quantized(codes()))
                    }
                    (Some(sum), _, &[up]) => sum.plus_gated(x, weights[0], up),
                    (Some(sum), ..) => sum.plus(x, weights[0]),
                });
            }
            let mut product = sum.expect("there is a term").epilogue(epilogue.parse::<Expr>()?);
            for (name, operand) in operands {
                product = product.operand(name, view(operand)?);
            }
            let product = product.integer("m", *m as i64).integer("n", *n as i64).integer("scale", number);
            let product = k_ends
                .into_iter()
                .fold(product.constant_weight(self.constant_weight), Matmul::groups_along_k);
            products.push(self.core_limit.into_iter().fold(product, Matmul::core_limit));
        }
        Ok(products)
    }

    /// The choices that are fixed for all `products`: half of the time the suite's own, and else a whole random plan.
    fn draw_plan(&self, suite: &Suite, target: &Target, products: &[Matmul]) -> Result<Option<Plan>> {
        let suits_all = |plan: Plan| {
            products
                .iter()
                .try_for_each(|it| it.clone().plan(plan.clone()).best_plan(target).map(drop))
                .map(|()| plan)
        };
        let best = |fixed| suits_all(products[0].clone().plan(fixed).best_plan(target)?);
        let own = || Planner { own: &suite.plan, best: Box::new(suits_all) }.random(0);
        match (own()?, self.seed % 2) {
            (Some(own), 1) if best(own.clone()).is_ok() => {
                Planner { own: &own, best: Box::new(best) }.random(self.seed)
            }
            (own, _) => Ok(own),
        }
    }

    /// Runs the products under a legal plan. It gives that plan, or `None` if the suite's plan excludes one.
    pub(crate) fn verify(&self, suite: &Suite) -> Result<Option<Plan>> {
        suite.blaming(self, |plan| self.run_and_check(suite, plan)).map(|ran| ran.map(|(plan, ())| plan))
    }

    fn run_and_check(&self, suite: &Suite, plan: &mut Plan) -> Result<Option<()>> {
        let copy = |buffers: &[Tensor], device: &Device| {
            buffers.iter().map(|buffer| buffer.to_device(device)).collect::<Result<Vec<_>>>()
        };
        let (on_host, device) = (self.on_host()?, &suite.device);
        let weights = on_host.1.iter().map(|weight| weight.to_device(device)).collect::<Result<_>>()?;
        let on_device = Data(copy(&on_host.0, device)?, weights);
        let products = self.products(&on_device)?;
        if let Some(target) = device.target() {
            let Some(drawn) = self.draw_plan(suite, &target, &products)? else { return Ok(None) };
            *plan = drawn;
        }
        let products: Vec<_> = products.into_iter().map(|product| product.plan(plan.clone())).collect();

        let dirty = |output: TensorView| Operand::dense(output.dtype(), output.shape(), Values::Poison);
        let outputs: Vec<_> = Siblings::new(products.clone())?.outputs()?.into_iter().map(dirty).collect();
        let before = outputs.iter().map(Operand::buffer).collect::<Result<Vec<_>>>()?;
        let run = |products: &[Matmul]| {
            let mut buffers = copy(&before, device)?;
            let views = outputs.iter().zip(&mut buffers).map(|(output, buffer)| output.view_mut(buffer));
            let views = views.collect::<Result<Vec<_>>>()?;
            match products {
                [sum] => sum.run_all_into(views)?,
                all => Siblings::new(all.to_vec())?.run_all_into(views)?,
            }
            copy(&buffers, &Device::cpu())
        };
        let after = run(&products)?;
        if let Some(again) = products.iter().map(|product| suite.again(product)).collect::<Option<Vec<_>>>() {
            for (first, second) in after.iter().zip(run(&again)?) {
                let is_steady = first.as_bytes()? == second.as_bytes()?;
                ensure!(is_steady, Internal, "the same call gave other bits the next time");
            }
        }
        let mut results = outputs.iter().zip(&after).map(|(output, buffer)| output.view(buffer));
        for product in self.products(&on_host)? {
            let own = results.by_ref().take(product.outputs()?.len()).collect::<Result<Vec<_>>>()?;
            suite.check(&product, own)?;
        }
        outputs.iter().zip(after).try_for_each(|(output, buffer)| output.check_surroundings(buffer)).map(Some)
    }
}

impl fmt::Display for Joint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inputs.iter().try_for_each(|input| write!(f, "{input}; "))?;
        for Member { weights, epilogue, .. } in &self.members {
            write!(f, "{epilogue} of")?;
            weights.iter().flatten().try_for_each(|weight| write!(f, " {weight}"))?;
            write!(f, "; ")?;
        }
        let Self { format, k_ends, constant_weight, core_limit, .. } = self;
        write!(f, "format {format:?}; ends {k_ends:?}; constant weight {constant_weight}; SMs {core_limit:?}")
    }
}
