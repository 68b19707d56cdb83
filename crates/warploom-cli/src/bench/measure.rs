//! Checking and timing everything that is entered for one problem.

use std::ffi::c_void;
use std::sync::OnceLock;

use warploom::{DType, Device, Error, Matmul, Plan, Result, Tensor};
use warploom_core::error;
use warploom_kernel::{Atom, Target};

use super::cuda::Stream;
use super::peer::Peer;
use super::pool::{Operands, Pool};
use super::race::{self, Launch, Regime, Turn};
use super::report::Figures;
use super::sample::Sample;
use super::worker::{Message, Settings};
use crate::suite::Problem;

/// The seconds that making operands and choosing the peer's kernel may take.
const SETUP: f64 = 3.0;

/// A problem, and the choices that each call of it is given.
pub(super) struct Job {
    pub problem: Problem,
    pub plans: Vec<Plan>,
}

/// The device on which products are timed, their peer, and the settings of the run.
pub(super) struct Harness<'a> {
    pub device: &'a Device,
    /// The device's stream, if it is CUDA's.
    pub stream: Option<&'a Stream>,
    pub peer: Option<Peer<'a>>,
    pub settings: &'a Settings,
}

/// The pools on the device, and on the peer's if that is another.
#[derive(Default)]
pub(super) struct Pools([Option<Pool>; 2]);

/// The operands of the first of `jobs`, from the pool in `slot`. If that pool cannot hold them, a new one replaces it,
/// which if possible also holds the later jobs of that type.
fn pooled_operands<'a>(slot: &'a mut Option<Pool>, device: &Device, jobs: &[Job]) -> Result<Operands<'a>> {
    let problem = jobs[0].problem;
    let dtype = problem.stored_type();
    let pool = match slot.take().filter(|pool| pool.serves(&problem)) {
        Some(pool) => pool,
        None => {
            let alike = jobs.iter().map(|job| &job.problem).filter(|problem| problem.stored_type() == dtype);
            Pool::new(device, dtype, alike).or_else(|_| Pool::new(device, dtype, [&problem].into_iter()))?
        }
    };
    slot.insert(pool).operands(problem)
}

/// The least time in which a card could do the arithmetic or move the bytes.
fn bound(problem: &Problem, Target { hardware, atoms, .. }: &Target) -> f64 {
    let plain = if problem.dtype == DType::F64 { hardware.f64_rate } else { hardware.f32_rate };
    let rate_of = |atom: &Atom| match (atom.input, problem.dtype) {
        (input, dtype) if input == dtype => atom.rate,
        // In planes, f32 takes three multiplies of f16.
        (DType::F16, DType::F32) if !atom.is_opaque() => atom.rate / 3,
        _ => 0,
    };
    let rate = atoms.iter().map(rate_of).fold(plain, u32::max);
    let peak = 2e6 * f64::from(rate) * f64::from(hardware.sm_count) * f64::from(hardware.megahertz);
    (problem.operations() / peak).max(problem.bytes() as f64 / (1e9 * f64::from(hardware.bandwidth)))
}

impl Harness<'_> {
    /// Measures each plan of the first job; the other jobs say how large a pool to make. It is an error only if the
    /// device is of no more use.
    pub(super) fn measure(
        &self,
        Pools([ours, theirs]): &mut Pools,
        jobs: &[Job],
        say: &mut dyn FnMut(Message),
    ) -> Result<Vec<Result<Figures>>> {
        let Job { problem, plans } = &jobs[0];
        say(Message::Busy { plan: None, seconds: SETUP });
        let (sample, operands) =
            match pooled_operands(ours, self.device, jobs).and_then(|it| Ok((it.sample()?, it))) {
                Ok(served) => served,
                Err(error) => return self.device.synchronize().map(|()| vec![Err(error); plans.len()]),
            };
        let operands = &operands;
        let peer = self.peer.as_ref().map(|peer| {
            let own = self
                .stream
                .is_none()
                .then(|| pooled_operands(theirs, &peer.stream.device, jobs))
                .transpose()?;
            peer.enter(own.as_ref().unwrap_or(operands).dequantized())
        });
        let launches: Vec<_> = plans.iter().map(|plan| self.launch(plan, operands)).collect();
        let mut turns = Vec::new();
        for (index, launch) in launches.iter().enumerate() {
            say(Message::Busy { plan: Some(index), seconds: 0.0 });
            // A captured call runs the kernels of a prepared one, so those are the ones to check.
            let prepared = self.product(&plans[index], operands, 0).and_then(|product| product.prepare());
            turns.push(prepared.and_then(|_| self.checked_turn(launch, &sample, operands)));
            self.device.synchronize()?;
        }

        let peer_turn = peer.iter().flatten().map(|entry| &entry.turn);
        let running: Vec<_> = turns.iter().flatten().chain(peer_turn).collect();
        let mut race = |rounds, regime: Regime| {
            say(Message::Busy { plan: None, seconds: rounds as f64 * regime.round_seconds(&running) });
            race::race(&running, rounds, regime)
        };
        let interleaved = race(self.settings.rounds, Regime::INTERLEAVED)?;
        let sustained = race(self.settings.sustained_rounds, Regime::SUSTAINED)?;
        let bound = self.peer.as_ref().map(|peer| bound(problem, peer.target()));
        let peer_place = peer.iter().flatten().map(|_| running.len() - 1).next();
        let peer = peer
            .as_ref()
            .map(|entry| entry.as_ref().map_or_else(Error::to_string, |entry| entry.description.clone()));
        let mut places = 0..;
        let outcomes = plans.iter().zip(&turns).map(|(plan, turn)| {
            turn.as_ref().map_err(Error::clone)?;
            let place = places.next().unwrap_or_default();
            let ratios = |times: &[Vec<f64>]| {
                let theirs = Some(&times[peer_place?]).filter(|theirs| !theirs.is_empty())?;
                Some(race::quartiles(theirs.iter().zip(&times[place]).map(|(theirs, ours)| theirs / ours)))
            };
            Ok(Figures {
                plan: self.product(plan, operands, 0)?.running_plan()?.map(|plan| plan.to_string()),
                seconds: race::median(&interleaved[place]),
                peer_seconds: peer_place.map(|place| race::median(&interleaved[place])),
                ratio: ratios(&interleaved),
                sustained_ratio: ratios(&sustained).map(|[_, median, _]| median),
                bound,
                peer: peer.clone(),
            })
        });
        Ok(outcomes.collect())
    }

    fn product<'a>(&self, plan: &Plan, operands: &'a Operands, set: usize) -> Result<Matmul<'a>> {
        Ok(self.settings.options.applied(operands.product(set)?).plan(plan.clone()))
    }

    /// Warploom's launch. As the peer does, it has its scratch memory before it is timed.
    fn launch<'a>(&'a self, plan: &'a Plan, operands: &'a Operands) -> Launch<'a> {
        let (device, scratch) = (operands.device(), OnceLock::<Result<Tensor>>::new());
        Box::new(move |set| {
            let allocate = |bytes| match scratch.get_or_init(|| Tensor::zeros(device, DType::U8, [bytes])) {
                Ok(tensor) if tensor.shape()[0] >= bytes => Ok(tensor.view().as_ptr().cast_mut()),
                Ok(_) => Err(error!(Internal, "the product's need of scratch memory grew to {bytes} bytes")),
                Err(error) => Err::<*mut c_void, _>(error.clone()),
            };
            let product = self.product(plan, operands, set)?;
            // SAFETY: the memory is large enough, and only these launches use it, one after another.
            operands.with_output(set, |output| unsafe { product.scratch_from(&allocate) }.run_into(output))
        })
    }

    fn checked_turn<'a>(
        &'a self,
        launch: &'a Launch<'a>,
        sample: &Sample,
        operands: &Operands,
    ) -> Result<Turn<'a>> {
        sample.check(launch)?;
        match self.stream {
            Some(stream) => Turn::graph(stream, launch, operands.sets()),
            None => Turn::calls(self.device, launch, operands.sets()),
        }
    }
}
