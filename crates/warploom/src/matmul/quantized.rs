//! Products with a quantised weight.

use warploom_core::expression::Half;
use warploom_core::{Grid, Matrix, Packing, Side, ensure, error};

use super::call::Source;
use super::sizes::Sizes;
use super::{Matmul, Role};
use crate::quantized::{Encoding, is_weight_type};
use crate::tensor::Region;
use crate::{QuantizedView, Result, TensorView};

impl<'a> Matmul<'a> {
    /// The product of `x`, which is `[.., M, K]`, and the transpose of `weight`, which is `[.., N, K]`.
    ///
    /// `x` holds f16, bf16 or f32, and sets the type of the product. No copy of the weight is made.
    pub fn quantized(x: impl Into<TensorView<'a>>, weight: impl Into<QuantizedView<'a>>) -> Self {
        let weight = weight.into();
        let parts @ [.., order] = weight.parts();
        let product = Self {
            encodings: [Some(weight.encoding), None],
            ..Self::new(x, codes(&weight.encoding, parts[0]))
        };
        let product = product.with_grid(&weight.encoding, &parts, [Side::ScalesOfB, Side::ZerosOfB]);
        order
            .into_iter()
            .fold(product, |product, order| product.with_operand(Role::Part(Side::Order), TensorView(order)))
    }

    /// As [`up`](Self::up), for a [`quantized`](Self::quantized) product and a weight of the same format.
    pub fn up_quantized(mut self, weight: impl Into<QuantizedView<'a>>) -> Self {
        let weight = weight.into();
        let parts = weight.parts();
        self = self.up(codes(&weight.encoding, parts[0]));
        self.encodings[1] = Some(weight.encoding);
        self.with_grid(&weight.encoding, &parts, [Side::ScalesOfUp, Side::ZerosOfUp])
    }

    fn with_grid(mut self, encoding: &Encoding, parts: &[Option<Region<'a>>], sides: [Side; 2]) -> Self {
        for (side, part) in sides.into_iter().zip(&parts[1..]) {
            self.operands.retain(|(role, _)| *role != Role::Part(side));
            self.operands.extend(part.map(|part| (Role::Part(side), unpadded(part, encoding.sizes().1).0)));
        }
        self
    }

    /// Refuses what cannot meet a quantised weight.
    pub(super) fn validate_encodings(&self) -> Result<()> {
        let has_up = self.given(&Role::Up).is_some();
        let (gate, up) = match &self.encodings {
            [None, None] => return Ok(()),
            [Some(gate), up] if up.is_some() == has_up => (gate, up.as_ref()),
            _ => return Err(error!(Invalid, "only one of the gate's weight and up's is quantised")),
        };
        let dtype = self.a.layout.dtype;
        ensure!(
            is_weight_type(dtype),
            Invalid,
            "x holds {dtype}, but a quantised weight takes f16, bf16 or f32"
        );
        ensure!(
            self.given(&Role::ScaleA).is_none(),
            Invalid,
            "a quantised weight has its own scales; give none"
        );
        let Some(up) = up else { return Ok(()) };
        ensure!(
            Encoding { moderate: gate.moderate, ..*up } == *gate,
            Invalid,
            "up is {up}, but the gate's weight is {gate}"
        );
        ensure!(
            !up.has_order,
            Unsupported,
            "weights with an activation order cannot be gated; multiply each alone"
        );
        Ok(())
    }

    /// How B is decoded. `bind` is given each side input that this takes.
    pub(super) fn packing(
        &self,
        sizes: &Sizes,
        is_gated: bool,
        mut bind: impl FnMut(Side, Source, [Option<usize>; 2]) -> Matrix,
    ) -> Option<Packing> {
        let [Some(encoding), up] = &self.encodings else { return None };
        let place = |side| Some(self.given(&Role::Part(side))?.0);
        let mut part = |side, of_b, half| {
            let source = match up {
                None if is_gated => Source::HalfOf(place(of_b)?, self.columns(half)),
                _ => Source::Given(place(side)?),
            };
            Some(bind(side, source, [Some(encoding.groups()), sizes.n]))
        };
        let mut grid = |[scales, zeros]: [Side; 2], half| {
            Some(Grid {
                scales: part(scales, Side::ScalesOfB, half)?,
                zeros: part(zeros, Side::ZerosOfB, half),
            })
        };
        Some(Packing {
            code: encoding.code,
            group: encoding.group as u64,
            moderate: self.encodings.iter().flatten().all(|encoding| encoding.moderate),
            b: grid([Side::ScalesOfB, Side::ZerosOfB], Half::Gate)?,
            up: grid([Side::ScalesOfUp, Side::ZerosOfUp], Half::Up),
            order: place(Side::Order)
                .map(|index| bind(Side::Order, Source::Given(index), [Some(sizes.k), None])),
        })
    }
}

/// A weight's codes as B.
fn codes<'a>(encoding: &Encoding, part: Option<Region<'a>>) -> TensorView<'a> {
    let bytes = encoding.code.line_bytes(encoding.sizes().2 as u64);
    unpadded(part.expect("every weight has codes"), bytes as usize).t()
}

fn unpadded(part: Region, columns: usize) -> TensorView {
    TensorView(part).narrow(part.layout.shape().len() - 1, 0..columns).expect("padding only adds columns")
}
