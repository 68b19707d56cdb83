//! Several independent launches as one, whose grid is their grids end to end.
//!
//! A block branches once, on its index, and then runs one of the kernels as it would have alone. The kernels share
//! nothing but the launch, so their shared memory overlaps.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use warploom_core::{Result, ensure};

use super::renumber::Renumbering;
use super::{Binary, Block, Comparison, Expr, Instruction, Kernel, Op, Parameter, Special, Type};
use super::{ValueId, ValueInfo, verify};
use crate::{Argument, Launch, Target};

impl Launch {
    /// Whether this launch and `other` run kernels of one name in blocks and clusters of one size.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let frame = |Self { kernel, cluster, .. }: &Self| (kernel.threads, kernel.blocks_per_sm, *cluster);
        self.kernel.name == other.kernel.name && frame(self) == frame(other)
    }

    /// The one launch that does the work of all `parts`, which are [alike](Self::is_like) and do not depend on each
    /// other. It is refused if its blocks or parameters are too many for `target`.
    pub(crate) fn join(mut parts: Vec<Self>, target: &Target) -> Result<Self> {
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        let (blocks, most) =
            (parts.iter().map(|it| u64::from(it.blocks)).sum::<u64>(), target.hardware.max_blocks);
        ensure!(blocks <= most.into(), Unsupported, "{blocks} blocks; {} takes {most}", target.name);

        let mut joint = Joint::like(&parts[0].kernel);
        let (mut first, mut bodies) = (0, Vec::new());
        for (index, part) in parts.iter().enumerate() {
            bodies.push(joint.take_in(part, &format!("p{index}_"), first));
            first += part.blocks;
        }
        let chain =
            bodies.into_iter().rev().reduce(|later, (start, then)| (start, joint.either(then, later)));
        let Joint { mut kernel, arguments } = joint;
        kernel.body = chain.expect("there are parts").1;
        verify(&kernel, target)?;
        Ok(Self {
            kernel: Arc::new(kernel),
            blocks: first,
            cluster: parts[0].cluster,
            arguments,
            constant_buffers: parts.iter().flat_map(|part| part.constant_buffers.iter().copied()).collect(),
            written_once: parts.iter().flat_map(|part| part.written_once.iter().copied()).collect(),
            most_per_sm: parts.iter().try_fold(0, |most, part| Some(part.most_per_sm?.max(most))),
            is_dependent: parts.iter().all(|part| part.is_dependent),
        })
    }
}

/// The joint kernel and its arguments, as they grow.
struct Joint {
    kernel: Kernel,
    arguments: Vec<Argument>,
}

impl Joint {
    /// An empty kernel with the name and the blocks of `model`.
    fn like(model: &Kernel) -> Self {
        let (parameters, parameter_names, shared, values, variables, fragments) = Default::default();
        let (name, body, fingerprint) = (model.name.clone(), Block::default(), OnceLock::new());
        let kernel = Kernel {
            name,
            parameters,
            parameter_names,
            shared,
            values,
            variables,
            fragments,
            body,
            fingerprint,
            ..*model
        };
        Self { kernel, arguments: Vec::new() }
    }

    /// Takes in the entities of `part`, whose blocks start at `first`, with `prefix` before its parameters' names.
    /// Gives the parameter that holds `first`, and the part's body. Parameters that it never reads are left out.
    fn take_in(&mut self, part: &Launch, prefix: &str, first: u32) -> (usize, Block) {
        let (theirs, mut inner) = (&*part.kernel, part.kernel.body.clone());
        let [start, count] = [("first_block", first), ("blocks", part.blocks)].map(|(name, number)| {
            self.declare(
                Parameter::Value(Type::U32),
                format!("{name}_of_{prefix}"),
                Argument::Bits(number.into()),
            )
        });
        let Kernel { values, variables, fragments, .. } = &self.kernel;
        let [values, variables, fragments] =
            [values.len(), variables.len(), fragments.len()].map(|it| it as u32);
        let mut kept = HashMap::new();
        let parameter = &mut |index: usize| {
            *kept.entry(index).or_insert_with(|| {
                let name = format!("{prefix}{}", theirs.parameter_names[index]);
                self.declare(theirs.parameters[index], name, part.arguments[index].clone())
            })
        };
        Renumbering { values, variables, fragments, parameter }.block(&mut inner);
        self.kernel.values.extend(&theirs.values);
        self.kernel.variables.extend(&theirs.variables);
        self.kernel.fragments.extend_from_slice(&theirs.fragments);
        self.kernel.shared.extend_from_slice(&theirs.shared);

        let mut body = Block::default();
        let [block, first] = self.block_and(start, &mut body);
        replace_grid(&mut inner, Expr::Binary(Binary::Subtract, block, first), Expr::Parameter(count));
        body.instructions.append(&mut inner.instructions);
        (start, body)
    }

    /// Runs `then` in the blocks before those of `later`, which start at the parameter `start`.
    fn either(&mut self, then: Block, (start, otherwise): (usize, Block)) -> Block {
        let mut body = Block::default();
        let [block, first] = self.block_and(start, &mut body);
        let condition = self.compute(Type::Bool, Expr::Compare(Comparison::Less, block, first), &mut body);
        let (op, at) = (Op::If { condition, then, otherwise }, self.kernel.at);
        body.instructions.push(Instruction { op, results: Vec::new(), at });
        body
    }

    /// Reads the block's index and the parameter `index` at the end of `body`.
    fn block_and(&mut self, index: usize, body: &mut Block) -> [ValueId; 2] {
        [Expr::Special(Special::Block), Expr::Parameter(index)]
            .map(|expr| self.compute(Type::U32, expr, body))
    }

    fn compute(&mut self, ty: Type, expr: Expr, body: &mut Block) -> ValueId {
        let value = ValueId(self.kernel.values.len() as u32);
        self.kernel.values.push(ValueInfo { ty, constant: None });
        body.instructions.push(Instruction { op: Op::Pure(expr), results: vec![value], at: self.kernel.at });
        value
    }

    fn declare(&mut self, parameter: Parameter, name: String, argument: Argument) -> usize {
        self.kernel.parameters.push(parameter);
        self.kernel.parameter_names.push(name);
        self.arguments.push(argument);
        self.arguments.len() - 1
    }
}

/// Makes `body` see `block` as its block's index, and `blocks` as the size of its grid.
fn replace_grid(body: &mut Block, block: Expr, blocks: Expr) {
    for Instruction { op, .. } in &mut body.instructions {
        match op {
            Op::Pure(expr @ Expr::Special(Special::Block)) => *expr = block,
            Op::Pure(expr @ Expr::Special(Special::Blocks)) => *expr = blocks,
            _ => op.blocks_mut().for_each(|inner| replace_grid(inner, block, blocks)),
        }
    }
}
