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

/// Each sibling's tiles start at its own first column, so the planner counts its width in runs of this many.
const WIDTH_UNIT: u64 = 64;
/// The least factor by which siblings must lengthen their joint product's plan for others to be weighed.
const LEAST_STRETCH: f64 = 1.02;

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
    Family { target, fixed, recall }.program(&siblings)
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

struct Family<'a> {
    target: &'a Target,
    fixed: &'a PartialPlan,
    recall: &'a dyn Fn(&Problem) -> Result<Arc<KernelSet>>,
}

impl Family<'_> {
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

    /// The plan of `whole`, the joint product of `siblings`. Its tiles may fit their own widths and shares of the SMs
    /// poorly, and then another plan of its kernel set may be faster.
    fn shared_plan(&self, siblings: &[Sibling], whole: &Problem) -> Result<Plan> {
        let first = self.plan(whole)?;
        let is_free = *self.fixed == PartialPlan::default() && !whole.options.batch_invariant;
        let Some(weight) = planner::weight_of(whole).filter(|_| is_free) else { return Ok(first) };
        if !self.stretch(siblings, whole, &first).is_ok_and(|stretch| stretch >= LEAST_STRETCH) {
            return Ok(first);
        }
        let mut best = (f64::INFINITY, first);
        for (joint, plan) in (self.recall)(&weight)?.every_plan(self.target, whole.m) {
            if joint >= best.0 {
                break;
            }
            let apart = self.stretch(siblings, whole, &plan).map_or(f64::INFINITY, |stretch| joint * stretch);
            best = if apart < best.0 { (apart, plan) } else { best };
        }
        Ok(best.1)
    }

    /// How many times as many waves of tiles `siblings` take under `plan` as `whole`, their joint product, would.
    fn stretch(&self, siblings: &[Sibling], whole: &Problem, plan: &Plan) -> Result<f64> {
        let (designs, joint) = (self.designs(siblings, plan)?, self.design(whole, plan)?);
        let (all, items) = (joint.gemm.sms, designs.iter().map(|design| design.schedule.items));
        let waves = |items: u32, sms: u32| {
            let waves = f64::from(items) / f64::from(resident_clusters(sms, plan));
            if plan.streamk { waves } else { waves.ceil() }
        };
        let apart = match plan.persistent {
            true => {
                let shares = items.zip(self.deal_sms(&designs, plan)?);
                shares.map(|(items, sms)| waves(items, sms.unwrap_or(all))).fold(0.0, f64::max)
            }
            false => waves(items.fold(0, u32::saturating_add), all),
        };
        Ok((apart / waves(joint.schedule.items, all)).max(1.0))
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
            let PartialPlan { atom, tile, warps, swap, planes, loader, loaders, serial, .. } = plan.into();
            let PartialPlan {
                split,
                reduce,
                multicast,
                persistent,
                pingpong,
                blocks,
                spread,
                overlap,
                streamk,
                ..
            } = plan.into();
            let tiling =
                PartialPlan { atom, tile, warps, swap, planes, loader, loaders, serial, ..*self.fixed };
            let fixed = PartialPlan {
                split,
                reduce,
                multicast,
                persistent,
                pingpong,
                blocks,
                spread,
                overlap,
                streamk,
                ..tiling
            };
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
    let n = more.fold(widest.n, |n, more| n.saturating_add(more.div_ceil(unit).saturating_mul(unit)));
    Ok(Problem { n, ..widest.clone() })
}

#[cfg(test)]
mod tests {
    use warploom_core::DType;

    use super::*;

    #[test]
    fn narrow_siblings_get_tiles_that_they_fill() {
        let target = &Target::named("sm_90a").unwrap();
        let recall = &|weight: &Problem| KernelSet::new(weight, target).map(Arc::new);
        let family = Family { target, fixed: &PartialPlan::default(), recall };
        let problems = [512, 128, 128].map(|n| Problem::dense(DType::BF16, &[], [8004, n, 896]));
        let siblings =
            problems.each_ref().map(|problem| Sibling { problem, first_buffer: 0, first_scalar: 0 });
        let whole = joint_problem(&siblings).unwrap();
        let plan = family.shared_plan(&siblings, &whole).unwrap();
        let stretch = family.stretch(&siblings, &whole, &plan).unwrap();
        assert!(stretch < 1.1, "{plan} takes {stretch} times the waves of the joint product");
    }
}
