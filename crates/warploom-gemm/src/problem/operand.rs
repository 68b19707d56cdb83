//! One operand of a product, with everything that belongs to it.

use std::ops::{Div, Mul};

use warploom_core::{Arrangement, Code, OperandId, Sidecar};

use super::{Tensor, Term};

/// A or B, indexed as (M or N, K).
#[derive(Clone, Debug)]
pub(crate) struct Operand {
    /// Which it is to the caller, whichever side of the kernel it is on.
    pub id: OperandId,
    /// The matrices that make it up, all of one size and type. The arrangement says how they combine.
    pub parts: Vec<Part>,
    /// Its matrices in the further terms of a sum.
    pub terms: Vec<Term>,
    pub arrangement: Arrangement,
    pub format: Format,
    pub rows: Rows,
    /// Whether no earlier kernel is still writing it.
    pub constant: bool,
}

/// One matrix of an operand. The other tensors are its [`Sidecar`]s, or its block scales.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub data: Tensor,
    pub scales: Option<Tensor>,
    pub zeros: Option<Tensor>,
    pub subscales: Option<Tensor>,
    pub high_bits: Option<Tensor>,
}

/// What an operand's stored elements mean.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Format {
    Plain,
    /// `span` rows share a scale for each [`BLOCK`](super::BLOCK) steps of K. It applies to the accumulators.
    BlockScaled {
        span: u32,
    },
    /// The data is bytes of packed codes, which are dequantised before they are multiplied.
    Codes(Codes),
    /// f32 as two f16 [planes](super::Gemm::in_planes). A part's scales are its rows' records.
    Planes,
    /// Activations that their repack [rounds](super::Gemm::with_rounded_activations). From then on they have scales.
    Rounded,
}

impl Format {
    /// The stored elements that `k` steps of K take in a row.
    pub(crate) fn stored<T: Mul<u32, Output = T> + Div<u32, Output = T>>(self, k: T) -> T {
        match self {
            Self::Codes(codes) => k / codes.per_byte(),
            Self::Planes => k * 2,
            _ => k,
        }
    }
}

/// How packed codes are dequantised.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Codes {
    pub code: Code,
    /// The steps of K that share a scale.
    pub group_size: u32,
    /// Whether every scale is known to lie in the range that the shortest decoding needs.
    pub bounded: bool,
}

/// Which of an operand's rows are multiplied. With none of these, all are, in order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rows {
    /// For each row of the product, the row of the data. Only a repack applies it.
    pub gather: Option<Tensor>,
    /// For each row of the product, the row of the block scales, which a repack leaves where they are.
    pub scale_gather: Option<Tensor>,
    /// For each matrix of the batch, the end of its range of rows.
    pub group_ends: Option<Tensor>,
    /// For each matrix of the batch, the end of its range of K.
    pub k_ends: Option<Tensor>,
    /// For each step of K, the column of a row that is multiplied there. Only a repack applies it.
    pub k_order: Option<Tensor>,
}

impl Codes {
    /// The codes in a byte of the low plane.
    pub(crate) fn per_byte(self) -> u32 {
        8 / self.code.low_bits()
    }

    /// The steps of K that a column of `sidecar` covers.
    pub(crate) fn depth(self, sidecar: Sidecar) -> u32 {
        self.code.depth(sidecar, self.group_size.into()) as u32
    }
}

impl Operand {
    /// What messages call it.
    pub(crate) fn name(&self) -> &'static str {
        ["A", "B"][self.id as usize]
    }

    /// The first part's data, which stands for the size, type and layout of all.
    pub(crate) fn data(&self) -> &Tensor {
        &self.parts[0].data
    }

    /// The accumulators that it contributes to for each element of the output.
    pub(crate) fn branches(&self) -> u32 {
        match self.arrangement {
            Arrangement::Single => 1,
            Arrangement::Gated => 2,
        }
    }

    pub(crate) fn codes(&self) -> Option<Codes> {
        if let Format::Codes(codes) = self.format { Some(codes) } else { None }
    }

    /// Whether its codes are an interleaved gate and up. Only then do a sidecar's rows lie two apart, with each of up's
    /// just after the gate's.
    pub(crate) fn has_interleaved_sidecars(&self) -> bool {
        let is_gated = self.codes().is_some() && self.parts.len() == 2;
        is_gated && self.parts.iter().flat_map(Part::sidecars).all(|sidecar| sidecar.strides[0] == 2)
    }

    /// The sidecars of its codes as they are stored: each part's in turn, or those that interleaved parts share.
    pub(crate) fn stored_sidecars(&self) -> Vec<Tensor> {
        if !self.has_interleaved_sidecars() {
            return self.parts.iter().flat_map(Part::sidecars).cloned().collect();
        }
        let shared = |gate: &Tensor| Tensor {
            size: [2 * gate.size[0], gate.size[1]],
            strides: [1, gate.strides[1]],
            ..gate.clone()
        };
        self.parts[0].sidecars().map(shared).collect()
    }

    /// The rows that share a block scale, if it has block scales.
    pub(crate) fn scale_span(&self) -> Option<u32> {
        if let Format::BlockScaled { span } = self.format { Some(span) } else { None }
    }

    /// Makes it the same for each index of a new outermost axis of the batch.
    pub(super) fn broadcast_outermost(&mut self) {
        self.tensors_mut().for_each(|tensor| tensor.batch_strides.insert(0, 0));
    }

    /// Why no loader can read it where it lies, if none can.
    pub(crate) fn repack_reason(&self) -> Option<&'static str> {
        let layout = |data: &Tensor| (data.strides, data.batch_strides.clone());
        let differs = self.parts[1..].iter().any(|part| layout(&part.data) != layout(self.data()));
        if matches!(self.format, Format::Rounded) && self.parts[0].scales.is_none() {
            Some("the activations are rounded to fp8")
        } else if self.rows.gather.is_some() {
            Some("the rows of A are gathered")
        } else if self.rows.k_order.is_some() {
            Some("the weight takes the columns of A in its own order")
        } else {
            (differs && !self.data().size.contains(&0)).then_some("gate and up have different strides")
        }
    }

    pub(super) fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let Rows { gather, scale_gather, group_ends, k_ends, k_order } = &mut self.rows;
        let parts = self.parts.iter_mut().flat_map(Part::tensors_mut);
        let terms = self.terms.iter_mut().flat_map(|term| &mut term.parts);
        parts.chain([gather, scale_gather, group_ends, k_ends, k_order].into_iter().flatten()).chain(terms)
    }
}

impl Part {
    /// The part that has beside its `data` whichever tensors `sidecar` gives.
    pub(super) fn new(data: Tensor, sidecar: impl FnMut(Sidecar) -> Option<Tensor>) -> Self {
        let [scales, zeros, subscales, high_bits] = Sidecar::ALL.map(sidecar);
        Self { data, scales, zeros, subscales, high_bits }
    }

    /// The tensors that it has beside its data, each with its kind.
    pub(crate) fn named_sidecars(&self) -> impl Iterator<Item = (Sidecar, &Tensor)> {
        let all = Sidecar::ALL.into_iter().zip([&self.scales, &self.zeros, &self.subscales, &self.high_bits]);
        all.filter_map(|(sidecar, tensor)| Some((sidecar, tensor.as_ref()?)))
    }

    /// The tensors that it has beside its data.
    pub(crate) fn sidecars(&self) -> impl Iterator<Item = &Tensor> {
        self.named_sidecars().map(|(_, tensor)| tensor)
    }

    /// Its data, and then the tensors beside that.
    pub(super) fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let Self { data, scales, zeros, subscales, high_bits } = self;
        std::iter::once(data).chain([scales, zeros, subscales, high_bits].into_iter().flatten())
    }
}
