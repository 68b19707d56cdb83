//! Sums of several products, and how a back end that cannot keep them in one set of accumulators computes them.

use crate::OperandId::{A, B};
use crate::{Binary, Epilogue, Matrix, Node, Operand, Position, Problem, Slot, Table};

/// A further product in a problem's sum. Its matrices are plain, and indexed as the problem's own operands are.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    /// The length of its share of each sum.
    pub k: u64,
    /// For A and for B, a matrix for each of that operand's parts.
    pub parts: [Vec<Matrix>; 2],
}

impl Term {
    pub(crate) fn transposed(&self) -> Self {
        Self { k: self.k, parts: [self.parts[1].clone(), self.parts[0].clone()] }
    }
}

/// One product of a [chain](Problem::chain).
#[derive(Clone, Debug)]
pub struct Link {
    /// The product, which has no further terms.
    pub problem: Problem,
    /// The slots whose tensors are not those of the same slots in the whole sum.
    moved: Vec<(Slot, Place)>,
}

/// Where a [`Link`] finds one of its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In a slot of the whole sum.
    Given(Slot),
    /// In the [partial sums](Problem::partial_bytes) with this part of B.
    Partial(usize),
}

impl Link {
    /// Where the tensor in `slot` of its problem lies.
    pub fn place(&self, slot: Slot) -> Place {
        self.moved.iter().find(|(moved, _)| *moved == slot).map_or(Place::Given(slot), |&(_, place)| place)
    }
}

impl Problem {
    /// The length of each sum, over all terms.
    pub fn whole_k(&self) -> u64 {
        self.terms.iter().fold(self.k, |k, term| k.saturating_add(term.k))
    }

    /// The size of the partial sums that a [chain](Self::chain) keeps for each part of B.
    pub fn partial_bytes(&self) -> u64 {
        let sizes = [self.m, self.n, self.sum_type().bytes().into()];
        self.batch.iter().chain(&sizes).fold(1, |bytes, &size| bytes.saturating_mul(size))
    }

    /// This sum as products that run one after another. All but the last add one term to a matrix of partial sums, in
    /// the accumulators' type. The last adds that matrix to its own accumulators, and runs the epilogue.
    pub fn chain(&self) -> Vec<Link> {
        let partial = Matrix::dense(self.sum_type(), &self.batch, [self.m, self.n]);
        let mut last = Link { problem: Self { terms: Vec::new(), ..self.clone() }, moved: Vec::new() };
        // Integers must wrap in the accumulators' type before an epilogue widens them, so then the last has no term.
        let wraps_first = self.epilogue_type() != self.sum_type();
        let mut links = Vec::new();
        for part in 0..self.b.parts.len() {
            let own = wraps_first.then_some((self.k, [Slot::Data(A, 0), Slot::Data(B, part)]));
            let further = self.terms.iter().enumerate();
            let further =
                further.map(|(index, it)| (it.k, [Slot::Term(index, A, 0), Slot::Term(index, B, part)]));
            for (number, (k, slots)) in further.chain(own).enumerate() {
                let mut link = self.bare(k, slots, &partial, part);
                if number > 0 {
                    link.add_partial(Node::Sum, &partial, part);
                }
                links.push(link);
            }
            last.add_partial([Node::Sum, Node::Up][part], &partial, part);
        }
        last.problem.k = if wraps_first { 0 } else { self.k };
        links.push(last);
        links
    }

    /// The link that stores the bare product of the matrices in `slots`, over `k`, as the `partial` sums of `part`.
    fn bare(&self, k: u64, slots: [Slot; 2], partial: &Matrix, part: usize) -> Link {
        let [a, b] = slots.map(|slot| Operand::plain(self.matrix(slot).expect("the term has it").clone()));
        let problem = Self {
            k,
            a,
            b: Operand { constant: self.b.constant, ..b },
            output: partial.clone(),
            options: self.options,
            compute: self.compute,
            ..Self::dense(self.compute, &self.batch, [self.m, self.n, 0])
        };
        let places = slots.map(Place::Given).into_iter().chain([Place::Partial(part)]);
        Link {
            problem,
            moved: [Slot::Data(A, 0), Slot::Data(B, 0), Slot::Output].into_iter().zip(places).collect(),
        }
    }
}

impl Link {
    /// Makes the epilogue read `sum` plus the `partial` sums of `part` wherever it reads `sum`, and likewise in a
    /// partner's column.
    fn add_partial(&mut self, sum: Node, partial: &Matrix, part: usize) {
        let Problem { operands, epilogue, m, n, .. } = &mut self.problem;
        let (index, with) = (operands.len(), |graph: &mut Epilogue, node| graph.intern(node, false));
        self.moved.push((Slot::EpilogueOperand(index), Place::Partial(part)));
        operands.push(partial.clone());
        *epilogue = epilogue.replacing(sum, |graph| {
            let [own, earlier] = [sum, Node::Operand(index)].map(|node| with(graph, node));
            with(graph, Node::Binary(Binary::Add, own, earlier))
        });
        let (table, partners) = (epilogue.tables.len(), epilogue.partners.clone());
        for (index, partner) in partners.iter().enumerate().filter(|(_, it)| usize::from(it.is_up) == part) {
            if epilogue.tables.len() == table {
                self.moved.push((Slot::Table(table), Place::Partial(part)));
                epilogue.tables.push(Table { matrix: partial.clone(), shape: [*m, *n] });
            }
            *epilogue = epilogue.replacing(Node::Partner(index), |graph| {
                let place = [
                    graph.intern(Node::Position(Position::Row), true),
                    graph.partner_column(&partner.distances),
                ];
                let [own, earlier] =
                    [Node::Partner(index), Node::Element(table, place)].map(|node| with(graph, node));
                with(graph, Node::Binary(Binary::Add, own, earlier))
            });
        }
    }
}
