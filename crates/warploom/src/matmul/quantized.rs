//! Products with a quantised weight.

use warploom_core::OperandId::{A, B};
use warploom_core::{Format, Operand, Packing, Part, Sidecar, Slot, ensure, error};

use super::call::Source;
use super::lower::Binder;
use super::{Matmul, Role};
use crate::quantized::{Encoding, ScaleRange, is_weight_type};
use crate::tensor::Region;
use crate::{DType, QuantizedView, Result, TensorView};

impl<'a> Matmul<'a> {
    /// The product of `x`, which is `[.., M, K]`, and the transpose of `weight`, which is `[.., N, K]`.
    ///
    /// `x` holds f16, bf16 or f32, and sets the type of the result. It is also the type that is multiplied, unless the
    /// weight is beyond its range, which takes f32. No copy of the weight is made.
    pub fn quantized(x: impl Into<TensorView<'a>>, weight: impl Into<QuantizedView<'a>>) -> Self {
        let weight = weight.into();
        let parts = weight.parts();
        let mut product = Self::new(x, codes(&weight.encoding, parts[0]));
        product.set_weight(0, weight.encoding, &parts);
        product.operands.extend(parts[5].map(|order| (Role::OfWeight(Slot::Order(A)), order)));
        product
    }

    /// As [`up`](Self::up), for a [`quantized`](Self::quantized) product and a weight of the same format.
    pub fn up_quantized(mut self, weight: impl Into<QuantizedView<'a>>) -> Self {
        let weight = weight.into();
        let parts = weight.parts();
        self = self.up(codes(&weight.encoding, parts[0]));
        self.set_weight(1, weight.encoding, &parts);
        self
    }

    /// Lets a [`quantized`](Self::quantized) product round `x` to `dtype` where that is faster, which is less accurate.
    ///
    /// With [`DType::I8`] the CPU multiplies bytes, with a scale for each 128 elements of a row. With [`DType::E4M3`] Hopper
    /// multiplies many rows on its 8-bit tensor cores, with a scale for each row, if the weight is int4 or fp8 in groups of
    /// a multiple of 128. Any other product leaves `x` as it is.
    pub fn activations(mut self, dtype: DType) -> Self {
        self.settings.options.activations = Some(dtype);
        self
    }

    /// Gives a `part` of B its `encoding`, and the sidecars among a weight's `parts`.
    fn set_weight(&mut self, part: usize, encoding: Encoding, parts: &[Option<Region<'a>>; 6]) {
        let ([_, sidecars @ .., _], (_, n, _)) = (parts, encoding.sizes());
        self.settings.encodings[part] = Some(encoding);
        for (slot, region) in Sidecar::ALL.map(|sidecar| sidecar.slot(B, part)).into_iter().zip(sidecars) {
            self.operands.retain(|(role, _)| *role != Role::OfWeight(slot));
            self.operands.extend(region.map(|region| (Role::OfWeight(slot), unpadded(region, n).0)));
        }
    }

    /// Refuses what cannot meet a quantised weight.
    pub(super) fn validate_encodings(&self) -> Result<()> {
        if let Some(dtype) = self.settings.options.activations {
            ensure!(
                matches!(dtype, DType::I8 | DType::E4M3),
                Invalid,
                "activations is {dtype}, but they can only be rounded to i8 or e4m3"
            );
            ensure!(
                self.settings.encodings[0].is_some(),
                Invalid,
                "activations are only rounded for a quantised weight"
            );
        }
        let has_up = self.given(&Role::Up).is_some();
        let (gate, up) = match &self.settings.encodings {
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
        ensure!(gate.is_like(up), Invalid, "up is {up}, but the gate's weight is {gate}");
        ensure!(
            !up.has_order,
            Unsupported,
            "weights with an activation order cannot be gated; multiply each alone"
        );
        Ok(())
    }

    /// The range that holds the scales of every quantised weight.
    pub(super) fn scale_range(&self) -> ScaleRange {
        self.settings
            .encodings
            .iter()
            .flatten()
            .map(|encoding| encoding.range)
            .fold(ScaleRange::Narrow, Ord::min)
    }

    /// Gives the operand `b` its format and its sidecars, if it holds codes.
    pub(super) fn bind_codes(&self, binder: &mut Binder, b: &mut Operand) {
        let [Some(encoding), up] = &self.settings.encodings else { return };
        let bounded = self.scale_range() >= ScaleRange::Bounded;
        b.format = Format::Codes(Packing { code: encoding.code, group: encoding.group as u64, bounded });
        let (parts, n) = (b.parts.len(), binder.sizes.n);
        let place = |slot| Some(self.given(&Role::OfWeight(slot))?.0);
        for (index, part) in b.parts.iter_mut().enumerate() {
            *part = Part::with_sidecars(part.data.clone(), |sidecar| {
                let source = match up {
                    Some(_) => Source::Given(place(sidecar.slot(B, index))?),
                    None => self.share_of(place(sidecar.slot(B, 0))?, index, parts),
                };
                Some(binder.bind(sidecar.slot(B, index), source, [Some(encoding.columns(sidecar)), n]))
            });
        }
    }
}

/// A weight's codes as B.
fn codes<'a>(encoding: &Encoding, part: Option<Region<'a>>) -> TensorView<'a> {
    let bytes = encoding.code.row_bytes(encoding.sizes().2 as u64);
    unpadded(part.expect("every weight has codes"), bytes as usize).t()
}

fn unpadded(part: Region, columns: usize) -> TensorView {
    TensorView(part).narrow(part.layout.shape().len() - 1, 0..columns).expect("padding only adds columns")
}
