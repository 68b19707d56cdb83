//! The peer at its best: the fastest of cuBLASLt's proposals, with its own epilogue where it has one.

use std::rc::Rc;

use warploom::{Result, Tensor};
use warploom_core::{ensure, error};
use warploom_driver::{Api, Backend, Loaded};
use warploom_kernel::Target;

use super::cublaslt::{Algorithm, Library, Product};
use super::cuda::Stream;
use super::elementwise;
use super::pool::Operands;
use super::race::{self, Launch, Regime, Turn};
use crate::suite::{Kind, Problem};

/// In how many rounds the algorithms that cuBLASLt proposes are compared.
const SELECTION_ROUNDS: usize = 4;

pub(super) struct Peer<'s> {
    pub stream: &'s Stream,
    library: Library,
    /// For the element-wise kernel.
    backend: Box<dyn Backend>,
}

/// The peer's entry for one problem.
pub(super) struct Entry<'a> {
    pub turn: Turn<'a>,
    pub description: String,
    /// It owns what the graph of the turn uses.
    launch: Launch<'a>,
}

/// A product, and what follows it if its epilogue is not fused.
struct Steps<'a> {
    product: Product<'a>,
    /// The second kernel, and the bare product that it reads.
    epilogue: Option<(Loaded<'a>, Tensor)>,
}

/// Those of a set's A, B, bias and addend, and of its scales of A and B if it has them.
fn addresses(operands: &Operands, set: usize) -> Result<[u64; 6]> {
    let [a, b, bias, add] = operands.inputs(set)?;
    let [of_a, of_b] = operands.extras(set)?.scales.unwrap_or([a, b]);
    Ok([a, b, bias, add, of_a, of_b].map(|view| view.as_ptr().addr() as u64))
}

impl<'s> Peer<'s> {
    pub(super) fn open(stream: &'s Stream) -> Result<Self> {
        Ok(Self { stream, library: Library::open(stream)?, backend: Api::Cuda.open(stream.index)? })
    }

    pub(super) fn name(&self) -> String {
        format!("cuBLASLt {}", self.library.version())
    }

    /// The card, as CUDA describes it.
    pub(super) fn target(&self) -> &Target {
        self.backend.target()
    }

    /// Finds the fastest proposal that computes the right product.
    pub(super) fn enter<'a>(&'a self, operands: Operands<'a>) -> Result<Entry<'a>> {
        let (steps, algorithms) = self.propose(&operands)?;
        let (steps, count) = (Rc::new(steps), algorithms.len());
        let second_kernel = if steps.epilogue.is_some() { ", then an element-wise kernel" } else { "" };
        let mut entries = Vec::new();
        for (number, algorithm) in (1..).zip(algorithms) {
            let (steps, own) = (steps.clone(), operands.clone());
            let launch: Launch = Box::new(move |set| self.launch(&steps, &algorithm, &own, set));
            // The first launch loads the kernel, and shows whether the library stands by its proposal.
            if launch(0).is_ok() {
                let turn = Turn::graph(self.stream, &launch, operands.sets())?;
                let description = format!("heuristic {number} of {count}{second_kernel}");
                entries.push(Entry { turn, description, launch });
            }
        }
        let turns: Vec<_> = entries.iter().map(|entry| &entry.turn).collect();
        let times = race::race(&turns, SELECTION_ROUNDS, Regime::INTERLEAVED)?;
        let mut ranked: Vec<_> = times.iter().map(|times| race::median(times)).zip(entries).collect();
        ranked.sort_by(|(a, _), (b, _)| a.total_cmp(b));
        let (sample, mut refusal) =
            (operands.sample()?, error!(Unsupported, "cuBLASLt launches none of its proposals"));
        for (_, entry) in ranked {
            match sample.check_peer(&entry.launch) {
                Ok(()) => return Ok(entry),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    fn propose<'a>(&'a self, operands: &Operands) -> Result<(Steps<'a>, Vec<Algorithm>)> {
        let problem = operands.problem;
        ensure!(problem.kind != Kind::Grouped, Unsupported, "cuBLASLt has no groups");
        let bare = Problem { bias: false, add: false, activation: None, gated: false, ..problem };
        let output_type = problem.dtype.output_type();
        let fits = problem == bare || problem.stored_type() == output_type;
        ensure!(fits, Unsupported, "cuBLASLt has no epilogue for {}", problem.dtype);
        let addresses = addresses(operands, 0)?;
        let describe = |problem| {
            let product = Product::new(&self.library, problem, addresses)?;
            product.algorithms().map(|algorithms| (product, algorithms))
        };
        match describe(problem) {
            Ok((product, algorithms)) => Ok((Steps { product, epilogue: None }, algorithms)),
            Err(refusal) if problem == bare => Err(refusal),
            Err(_) => {
                let (product, algorithms) = describe(bare)?;
                let kernel = Loaded::new(&*self.backend, &elementwise::program(&problem, self.target())?)?;
                let between = Tensor::zeros(operands.device(), output_type, bare.output_shape())?;
                Ok((Steps { product, epilogue: Some((kernel, between)) }, algorithms))
            }
        }
    }

    fn launch(&self, steps: &Steps, algorithm: &Algorithm, operands: &Operands, set: usize) -> Result<()> {
        let inputs @ [_, _, bias, add, ..] = addresses(operands, set)?;
        let output = operands.with_output(set, |output| Ok(output.view().as_ptr().addr() as u64))?;
        let stream = warploom_driver::Stream(self.stream.handle().addr());
        // SAFETY: these are the problem's operands, on this stream, and the tensor between has the bare product's
        // shape.
        unsafe {
            let Some((kernel, between)) = &steps.epilogue else {
                return steps.product.launch(algorithm, inputs, output);
            };
            let between = between.view().as_ptr().addr() as u64;
            steps.product.launch(algorithm, inputs, between)?;
            kernel.launch(&[between, bias, add, output], &[], None, stream)
        }
    }
}
