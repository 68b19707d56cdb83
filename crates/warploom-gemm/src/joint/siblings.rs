//! Siblings: products that differ in their weights, their widths and their epilogues, in one launch.
//!
//! They are planned as one product of their joint width. Each then gets a kernel of its own under that plan, with its
//! share of the SMs, and the kernels are joined side by side. So no part knows of siblings, and each sibling keeps the
//! store that suits its epilogue.

use std::sync::Arc;

use warploom_core::{ErrorKind, Options, Problem, Result, common_multiple};
use warploom_kernel::{Address, Buffer, Program, Target};

use super::build;
use crate::compose::Design;
use crate::plan::{PartialPlan, Plan};
use crate::planner::{self, KernelSet};
use crate::problem::Gemm;
use crate::schedule::resident_clusters;

/// The planner counts a sibling's width in runs of this many columns, so that the joint product's rows stay aligned.
const WIDTH_UNIT: u64 = 64;

/// The program that computes all `products`, each a problem and the number of its scalars, none of which writes what
/// another touches. It binds each one's [matrices](Problem::matrices) in turn, and their scalars likewise. Each plan makes
/// the `fixed` choices, and `recall` gives the [`KernelSet`] of a weight.
///
/// Those that no one launch serves are halved until one does.
pub fn build_siblings<'a>(
    products: impl IntoIterator<Item = (&'a Problem, usize)>,
    target: &Target,
    fixed: &PartialPlan,
    recall: &dyn Fn(&Problem) -> Result<Arc<KernelSet>>,
) -> Result<Program> {
    let (mut siblings, mut first_buffer, mut first_scalar) = (Vec::new(), 0, 0);
    for (problem, scalars) in products {
        siblings.push(Sibling { problem, first_buffer, first_scalar });
        (first_buffer, first_scalar) = (first_buffer + problem.slots().count(), first_scalar + scalars);
    }
    Joiner { target, fixed, recall }.program(&siblings)
}

/// One of the problems, and where its buffers and scalars start among those of all.
struct Sibling<'a> {
    problem: &'a Problem,
    first_buffer: usize,
    first_scalar: usize,
}

impl Sibling<'_> {
    /// Its program under `plan`, on at most `sms` SMs.
    fn program(&self, target: &Target, plan: &Plan, sms: Option<u32>) -> Result<Program> {
        let options = Options { core_limit: sms.or(self.problem.options.core_limit), ..self.problem.options };
        let place = |buffer| match buffer {
            Buffer::Bound(index) => Address::from(Buffer::Bound(self.first_buffer + index)),
            Buffer::Scratch => buffer.into(),
        };
        Ok(build(&Problem { options, ..self.problem.clone() }, target, plan)?
            .rebound(place, self.first_scalar))
    }
}

/// What plans siblings and joins their programs.
struct Joiner<'a> {
    target: &'a Target,
    fixed: &'a PartialPlan,
    recall: &'a dyn Fn(&Problem) -> Result<Arc<KernelSet>>,
}

impl Joiner<'_> {
    fn plan(&self, problem: &Problem) -> Result<Plan> {
        planner::plan_recalling(problem, self.target, self.fixed, self.recall)
    }

    fn program(&self, siblings: &[Sibling]) -> Result<Program> {
        if let [only] = siblings {
            return only.program(self.target, &self.plan(only.problem)?, None);
        }
        match self.together(siblings) {
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported => {
                let (left, right) = siblings.split_at(siblings.len() / 2);
                Ok(Program::in_turn([self.program(left)?, self.program(right)?]))
            }
            outcome => outcome,
        }
    }

    /// The program whose main kernel serves all `siblings`, or the reason why there is none.
    fn together(&self, siblings: &[Sibling]) -> Result<Program> {
        let whole = joint_problem(siblings)?;
        let plan = self.shared_plan(siblings, &whole)?;
        for sibling in siblings.iter().filter(|it| it.problem.options.batch_invariant) {
            // M may decide which siblings go together, so their joint width must not decide a row's bits.
            let own = self.plan(sibling.problem)?;
            require!(
                (own.slices(), own.atom) == (plan.slices(), plan.atom),
                "together they would add in another order"
            );
        }
        let designs = self.designs(siblings, &plan)?;
        let shares = self.deal_sms(&designs, &plan)?;
        let programs = siblings.iter().zip(designs).zip(shares);
        let programs =
            programs.map(|((sibling, design), sms)| sibling.program(self.target, &design.plan, sms));
        let program = Program::side_by_side(programs.collect::<Result<Vec<_>>>()?, self.target)?;
        let limit = whole.options.scratch_limit.unwrap_or(Options::SCRATCH_LIMIT);
        require!(program.scratch_bytes <= limit, "together they need too much scratch memory");
        Ok(program)
    }

    /// The plan of `whole`, the joint product of `siblings`. The best for that product may divide the SMs poorly among
    /// them, and then another is faster.
    fn shared_plan(&self, siblings: &[Sibling], whole: &Problem) -> Result<Plan> {
        let is_free = *self.fixed == PartialPlan::default() && !whole.options.batch_invariant;
        let ranking = is_free.then(|| planner::ranking(whole, self.target, self.recall).ok()).flatten();
        let (mut best, mut least) = (None, f64::INFINITY);
        for (joint, plan) in ranking.unwrap_or_default() {
            if joint >= least {
                break;
            }
            let apart = self.slowdown(siblings, whole, &plan).map_or(f64::INFINITY, |factor| joint * factor);
            if apart < least {
                (best, least) = (Some(plan), apart);
            }
        }
        best.map_or_else(|| self.plan(whole), Ok)
    }

    /// How many times as many waves of tiles `siblings` take under `plan`, each on its own SMs, as the planner counts for
    /// `whole`, their joint product.
    fn slowdown(&self, siblings: &[Sibling], whole: &Problem, plan: &Plan) -> Result<f64> {
        let gemm = Gemm::new(whole, self.target)?;
        let (joint, designs) =
            (Design::new(&gemm, self.target, plan, false)?.schedule, self.designs(siblings, plan)?);
        let waves = |items: u64, sms: u32| {
            let waves = items as f64 / f64::from(resident_clusters(sms, plan));
            if plan.streamk { waves } else { waves.ceil() }
        };
        let items = designs.iter().map(|design| u64::from(design.schedule.items));
        let apart = if plan.persistent {
            let shares = items.zip(self.deal_sms(&designs, plan)?);
            shares.map(|(items, sms)| waves(items, sms.unwrap_or(gemm.sms))).fold(0.0, f64::max)
        } else {
            waves(items.sum(), gemm.sms)
        };
        let (axis, extent) =
            (usize::from(!plan.swap), [0, 1].map(|axis| plan.tile[axis] * plan.multicast[axis]));
        let counted =
            u64::from(joint.items / joint.tiles[axis]) * gemm.tiles_with(whole.m, plan.swap, extent)[axis];
        Ok((apart / waves(counted, gemm.sms)).max(1.0))
    }

    /// The design of each of `siblings` under `plan`, if one kernel can hold them all.
    fn designs(&self, siblings: &[Sibling], plan: &Plan) -> Result<Vec<Design>> {
        let designs = siblings.iter().map(|it| self.design(it.problem, plan)).collect::<Result<Vec<_>>>()?;
        let are_alike = designs.iter().all(|design| design.warps.total == designs[0].warps.total);
        require!(are_alike, "their blocks differ in size");
        Ok(designs)
    }

    /// The design of `problem` under `plan`, or else under the best plan with the same blocks and tiles.
    fn design(&self, problem: &Problem, plan: &Plan) -> Result<Design> {
        let gemm = Gemm::new(problem, self.target)?;
        Design::new(&gemm, self.target, plan, false).or_else(|_| {
            macro_rules! keeping {
                ($($key:ident)*) => { PartialPlan { $($key: Some(plan.$key),)* ..*self.fixed } };
            }
            let fixed = keeping!(
                atom tile warps swap planes loader loaders serial
                split reduce multicast persistent pingpong blocks spread overlap streamk
            );
            Ok(Design::new(&gemm, self.target, &planner::plan(problem, self.target, &fixed)?, false)?)
        })
    }

    /// Deals the SMs out among `designs`, one at a time to the design with the most work for each of its clusters, for
    /// as long as all clusters of `plan` fit the device at once.
    fn deal_sms(&self, designs: &[Design], plan: &Plan) -> Result<Vec<Option<u32>>> {
        let (hardware, all) = (&self.target.hardware, designs[0].gemm.sms);
        if hardware.has_watchdog && all == hardware.sm_count {
            // A share would make the blocks persistent, and so too long-lived.
            return Ok(vec![None; designs.len()]);
        }
        let clusters = |sms| resident_clusters(sms, plan);
        let fits = |shares: &[u32]| shares.iter().copied().map(clusters).sum::<u32>() <= clusters(all);
        let mut shares = vec![1; designs.len()];
        require!(fits(&shares), "there are fewer SMs than products");
        loop {
            let load = |index: &usize| {
                f64::from(designs[*index].schedule.items) / f64::from(clusters(shares[*index]))
            };
            let busiest = (0..designs.len()).max_by(|a, b| load(a).total_cmp(&load(b))).unwrap_or(0);
            shares[busiest] += 1;
            if !fits(&shares) {
                shares[busiest] -= 1;
                return Ok(shares.into_iter().map(Some).collect());
            }
        }
    }
}

/// The product that the planner takes all `siblings` for: the widest, with the columns of the others too.
fn joint_problem(siblings: &[Sibling]) -> Result<Problem> {
    let mut problems: Vec<_> = siblings.iter().map(|sibling| sibling.problem).collect();
    let width = |problem: &Problem| problem.n * problem.b.parts.len() as u64;
    problems.sort_by_key(|problem| std::cmp::Reverse(width(problem)));
    let (widest, others) = (problems[0], &problems[1..]);
    let frame = |it: &Problem| (it.batch.clone(), it.m, it.k, it.compute, it.options, it.is_empty());
    require!(
        others.iter().all(|other| frame(other) == frame(widest)),
        "they differ in more than their widths"
    );
    let more = others.iter().map(|other| width(other).div_ceil(widest.b.parts.len() as u64));
    let heads = widest.results().filter_map(|result| result.reduction?.span[1].map(u64::from));
    let unit = widest.epilogue.partner_period(common_multiple(heads.chain([WIDTH_UNIT])));
    let more: Vec<_> = more.map(|more| more.div_ceil(unit).saturating_mul(unit)).collect();
    let mut narrowest = more.iter().rev().map(|more| more.saturating_mul(widest.b.parts.len() as u64));
    let sibling_columns = std::array::from_fn(|_| narrowest.next().unwrap_or(0));
    let n = more.into_iter().fold(widest.n, u64::saturating_add);
    Ok(Problem { n, options: Options { sibling_columns, ..widest.options }, ..widest.clone() })
}

#[cfg(test)]
mod tests {
    use warploom_core::DType;

    use super::*;

    #[test]
    fn narrow_siblings_get_tiles_that_they_fill() {
        let target = &Target::named("sm_90a").unwrap();
        let recall = &|weight: &Problem| KernelSet::new(weight, target).map(Arc::new);
        let joiner = Joiner { target, fixed: &PartialPlan::default(), recall };
        for (m, widths, k) in [(8004, [512, 128, 128], 896), (1745, [768, 128, 128], 12160)] {
            for fixed_size in [false, true] {
                let options = Options { fixed_size, ..Options::default() };
                let problems =
                    widths.map(|n| Problem { options, ..Problem::dense(DType::BF16, &[], [m, n, k]) });
                let siblings =
                    problems.each_ref().map(|problem| Sibling { problem, first_buffer: 0, first_scalar: 0 });
                let whole = joint_problem(&siblings).unwrap();
                let plan = joiner.shared_plan(&siblings, &whole).unwrap();
                let columns = u64::from(plan.tile[usize::from(!plan.swap)]);
                let covered: u64 = widths.iter().map(|n| n.next_multiple_of(columns)).sum();
                assert!(covered <= whole.n * 9 / 8, "{plan} covers {covered} columns for {widths:?}");
                let slowdown = joiner.slowdown(&siblings, &whole, &plan).unwrap();
                assert!(slowdown < 1.1, "{plan} takes {slowdown} times the waves of the joint product");
            }
        }
    }
}
