//! The one list of a problem's tensors: which there are, their sizes, and the order in which a launch binds them.

use crate::OperandId::{self, A, B};
use crate::{Matrix, Problem, Sidecar};

/// Names one of a problem's tensors. A number counts an operand's parts, or else the tensors of that kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Slot {
    /// [`Part::data`](crate::Part::data).
    Data(OperandId, usize),
    /// [`Part::scales`](crate::Part::scales).
    Scales(OperandId, usize),
    /// [`Part::zeros`](crate::Part::zeros).
    Zeros(OperandId, usize),
    /// [`Part::subscales`](crate::Part::subscales).
    Subscales(OperandId, usize),
    /// [`Part::high_bits`](crate::Part::high_bits).
    HighBits(OperandId, usize),
    /// [`Gather::indices`](crate::Gather::indices).
    Indices(OperandId),
    /// [`Groups::ends`](crate::Groups::ends).
    Ends(OperandId),
    /// The ends of [`Rows::k_groups`](crate::Rows::k_groups).
    KEnds(OperandId),
    /// [`Rows::order`](crate::Rows::order).
    Order(OperandId),
    /// In one of [`Problem::terms`], a part of one operand.
    Term(usize, OperandId, usize),
    /// One of [`Problem::operands`].
    EpilogueOperand(usize),
    /// One of [`Epilogue::tables`](crate::Epilogue::tables).
    Table(usize),
    /// [`Problem::output`].
    Output,
    /// One of [`Epilogue::extras`](crate::Epilogue::extras).
    Extra(usize),
}

impl Slot {
    /// What a kernel's parameters for the tensor are called. The second part of B is a gated product's up weight.
    pub fn name(self) -> &'static str {
        let of_part = |names: [&'static str; 3], id: OperandId, part: usize| names[id as usize + part.min(1)];
        match self {
            Self::Data(id, part) => of_part(["a", "b", "up"], id, part),
            Self::Scales(id, part) => of_part(["a_scales", "b_scales", "up_scales"], id, part),
            Self::Zeros(id, part) => of_part(["a_zeros", "b_zeros", "up_zeros"], id, part),
            Self::Subscales(id, part) => of_part(["a_subscales", "b_subscales", "up_subscales"], id, part),
            Self::HighBits(id, part) => of_part(["a_high_bits", "b_high_bits", "up_high_bits"], id, part),
            Self::Term(_, id, part) => of_part(["term_a", "term_b", "term_up"], id, part),
            Self::Indices(_) => "gather",
            Self::Ends(_) | Self::KEnds(_) => "group_ends",
            Self::Order(_) => "k_order",
            Self::EpilogueOperand(_) => "operand",
            Self::Table(_) => "table",
            Self::Output => "out",
            Self::Extra(_) => "extra_out",
        }
    }

    /// The operand that the tensor belongs to, unless it is the epilogue's.
    pub fn operand(self) -> Option<OperandId> {
        match self {
            Self::Data(id, _) | Self::Scales(id, _) | Self::Zeros(id, _) => Some(id),
            Self::Subscales(id, _) | Self::HighBits(id, _) => Some(id),
            Self::Indices(id) | Self::Ends(id) | Self::KEnds(id) | Self::Order(id) | Self::Term(_, id, _) => {
                Some(id)
            }
            Self::EpilogueOperand(_) | Self::Table(_) | Self::Output | Self::Extra(_) => None,
        }
    }
}

/// Borrows the matrix in a slot, shared or with `mut`.
macro_rules! borrow {
    ($problem:ident, $slot:ident, $get:ident, $as_ref:ident $(, $mut:tt)?) => {
        Some(match $slot {
            Slot::Data(id, part) => &$($mut)? $problem[id].parts.$get(part)?.data,
            Slot::Scales(id, part) => $problem[id].parts.$get(part)?.scales.$as_ref()?,
            Slot::Zeros(id, part) => $problem[id].parts.$get(part)?.zeros.$as_ref()?,
            Slot::Subscales(id, part) => $problem[id].parts.$get(part)?.subscales.$as_ref()?,
            Slot::HighBits(id, part) => $problem[id].parts.$get(part)?.high_bits.$as_ref()?,
            Slot::Indices(id) => &$($mut)? $problem[id].rows.gather.$as_ref()?.indices,
            Slot::Ends(id) => &$($mut)? $problem[id].rows.groups.$as_ref()?.ends,
            Slot::KEnds(id) => &$($mut)? $problem[id].rows.k_groups.$as_ref()?.ends,
            Slot::Order(id) => $problem[id].rows.order.$as_ref()?,
            Slot::Term(index, id, part) => $problem.terms.$get(index)?.parts[id as usize].$get(part)?,
            Slot::EpilogueOperand(index) => $problem.operands.$get(index)?,
            Slot::Table(index) => &$($mut)? $problem.epilogue.tables.$get(index)?.matrix,
            Slot::Output => &$($mut)? $problem.output,
            Slot::Extra(index) => &$($mut)? $problem.epilogue.extras.$get(index)?.matrix,
        })
    };
}

impl Problem {
    /// Every tensor, in the order in which a launch binds them. Stored tuned plans are keyed on this order.
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        let extras = (0..self.epilogue.extras.len()).map(Slot::Extra);
        [Slot::Data(A, 0), Slot::Data(B, 0), Slot::Output]
            .into_iter()
            .chain(self.further_inputs())
            .chain(extras)
    }

    /// The tensors that are read beside the first parts' data of A and B, in the order in which they are bound.
    pub fn further_inputs(&self) -> impl Iterator<Item = Slot> {
        let of_parts = move |first: usize, slot: fn(OperandId, usize) -> Slot| {
            let parts = move |id| (first..self[id].parts.len()).map(move |part| slot(id, part));
            OperandId::BOTH.into_iter().flat_map(parts)
        };
        let of_term = |index| [(A, 0), (A, 1), (B, 0), (B, 1)].map(|(id, part)| Slot::Term(index, id, part));
        (0..self.operands.len())
            .map(Slot::EpilogueOperand)
            .chain((0..self.epilogue.tables.len()).map(Slot::Table))
            .chain(of_parts(1, Slot::Data))
            .chain(OperandId::BOTH.map(Slot::Indices))
            .chain(OperandId::BOTH.map(Slot::Ends))
            .chain(OperandId::BOTH.map(Slot::KEnds))
            .chain(of_parts(0, Slot::Scales))
            .chain(
                [Slot::Zeros, Slot::Subscales, Slot::HighBits]
                    .into_iter()
                    .flat_map(move |it| of_parts(0, it)),
            )
            .chain(OperandId::BOTH.map(Slot::Order))
            .chain((0..self.terms.len()).flat_map(of_term))
            .filter(|&slot| self.matrix(slot).is_some())
    }

    /// The index of `slot` among a launch's buffers, if the problem has that tensor.
    pub fn binding(&self, slot: Slot) -> Option<usize> {
        self.slots().position(|bound| bound == slot)
    }

    /// The matrix in `slot`, if the problem has that tensor.
    pub fn matrix(&self, slot: Slot) -> Option<&Matrix> {
        borrow!(self, slot, get, as_ref)
    }

    /// Every matrix with its slot, in the order in which a launch binds them.
    pub fn matrices(&self) -> impl Iterator<Item = (Slot, &Matrix)> {
        self.slots().filter_map(|slot| Some((slot, self.matrix(slot)?)))
    }

    /// Lets `change` alter each matrix, in the order in which a launch binds them.
    pub fn change_matrices(&mut self, mut change: impl FnMut(Slot, &mut Matrix)) {
        for slot in self.slots().collect::<Vec<_>>() {
            change(slot, self.matrix_mut(slot).expect("the slot was listed"));
        }
    }

    /// The matrix in `slot`, to change, if the problem has that tensor.
    pub fn matrix_mut(&mut self, slot: Slot) -> Option<&mut Matrix> {
        borrow!(self, slot, get_mut, as_mut, mut)
    }

    /// The rows and the columns of each matrix in `slot`, which the problem has.
    pub fn shape(&self, slot: Slot) -> [u64; 2] {
        let Self { m, n, k, .. } = *self;
        let rows = |id| if id == A { m } else { n };
        let stored_rows = |id| self[id].rows.gather.as_ref().map_or(rows(id), |gather| gather.rows);
        let of_codes = |id: OperandId, sidecar| {
            let packing = self[id].format.packing().expect("only codes have this tensor");
            [stored_rows(id), k.div_ceil(packing.depth(sidecar))]
        };
        match slot {
            Slot::Subscales(id, _) => of_codes(id, Sidecar::Subscales),
            Slot::HighBits(id, _) => of_codes(id, Sidecar::HighBits),
            Slot::Data(id, _) => [stored_rows(id), self[id].format.stored_columns(k)],
            Slot::Scales(id, _) | Slot::Zeros(id, _) => {
                let [span, depth] =
                    self[id].format.scale_block().expect("an operand with scales is not plain");
                [stored_rows(id).div_ceil(span), k.div_ceil(depth)]
            }
            Slot::Term(index, id, _) => [rows(id), self.terms[index].k],
            Slot::Indices(id) => [rows(id), 1],
            Slot::Ends(_) | Slot::KEnds(_) => [1, 1],
            Slot::Order(_) => [k, 1],
            Slot::EpilogueOperand(_) => [m, n],
            Slot::Table(index) => self.epilogue.tables[index].shape,
            Slot::Output => self.epilogue.reduction.map_or([m, n], |it| it.shape([m, n])),
            Slot::Extra(index) => self.epilogue.extras[index].reduction.map_or([m, n], |it| it.shape([m, n])),
        }
    }
}
