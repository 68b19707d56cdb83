//! A weight's bytes on the host: assembling them, joining them, and measuring their scales.

use warploom_core::quantized::Subscales;
use warploom_core::{Sidecar, element, ensure, error};
use warploom_cpu::{Unpacked, with_standard_floats};

use super::{Encoding, QuantizedView, QuantizedWeight, ScaleRange};
use crate::device::CPU;
use crate::tensor::Layout;
use crate::{DType, Result, Tensor, TensorView};

impl QuantizedWeight {
    /// Joins weights of one format and shape along a new first axis, as the experts of a grouped product.
    pub fn stack<'w>(weights: impl IntoIterator<Item = impl Into<QuantizedView<'w>>>) -> Result<Self> {
        let weights: Vec<QuantizedView> = weights.into_iter().map(Into::into).collect();
        if let Some(index) = weights.iter().position(|weight| weight.encoding.has_order) {
            return Err(error!(
                Unsupported,
                "weight {index} has an activation order, so it cannot be stacked"
            ));
        }
        let (encoding, first) = (Encoding::shared_by(&weights)?, weights[0]);
        let weight = Layout::dense(first.dtype(), &[&[weights.len()], first.shape()].concat())?;
        let mut stacked = Self::zeros(Encoding { weight, ..encoding })?;
        let ((places, _), target) = (stacked.encoding.parts(), stacked.data.as_bytes_mut()?);
        for (index, weight) in weights.iter().enumerate() {
            for ((start, _), part) in places.into_iter().flatten().zip(weight.parts().into_iter().flatten()) {
                TensorView(part).with_host_bytes(|part| {
                    target[start + index * part.len()..][..part.len()].copy_from_slice(part);
                    Ok(())
                })?;
            }
        }
        stacked.moved_to(first.data.device()?)
    }

    /// A weight on the CPU that is still to be filled.
    pub(crate) fn zeros(encoding: Encoding) -> Result<Self> {
        Ok(Self { encoding, data: Tensor::zeros(&CPU, DType::U8, [encoding.parts().1])? })
    }

    /// The weight on the CPU whose rows `fill` gives, by their indices through all its matrices. A row starts as zeros.
    pub(crate) fn from_rows(encoding: Encoding, fill: impl Fn(usize, &mut Unpacked) + Sync) -> Result<Self> {
        Self::try_from_rows(encoding, |row, unpacked| {
            fill(row, unpacked);
            Ok(())
        })
    }

    /// The weight on the CPU whose rows `fill` gives, as for [`from_rows`](Self::from_rows), or its first failure.
    pub(crate) fn try_from_rows(
        encoding: Encoding,
        fill: impl Fn(usize, &mut Unpacked) -> Result<()> + Sync,
    ) -> Result<Self> {
        let mut weight = Self::zeros(encoding)?;
        warploom_cpu::pack_weight(&encoding.storage(), weight.data.as_bytes_mut()?, &fill)?;
        Ok(Self { encoding: weight.view().measured()?.encoding, ..weight })
    }

    /// Says which column each code belongs to, if the encoding has an order.
    #[cfg(feature = "files")]
    pub(crate) fn set_order(&mut self, columns: &[i32]) -> Result<()> {
        if let Some(start) = self.encoding.storage().order {
            self.data.as_bytes_mut()?[start..][..size_of_val(columns)]
                .copy_from_slice(bytemuck::cast_slice(columns));
        }
        Ok(())
    }
}

impl Encoding {
    /// The encoding of each of `weights`, with a range of scales that holds them all.
    pub(super) fn shared_by(weights: &[QuantizedView]) -> Result<Self> {
        let first = weights.first().ok_or_else(|| error!(Invalid, "there are no weights to join"))?.encoding;
        for (index, QuantizedView { encoding: other, .. }) in weights.iter().enumerate() {
            ensure!(first.is_like(other), Invalid, "weight {index} is {other}, but the first is {first}");
        }
        Ok(Self {
            range: weights.iter().map(|it| it.encoding.range).fold(ScaleRange::Narrow, Ord::min),
            ..first
        })
    }
}

impl QuantizedView<'_> {
    /// This weight, with the range of its scales noted in its description. It reads them, so on a GPU it waits.
    ///
    /// A description that release 0.1.0 wrote gives a wider range, with which some products take a slower kernel.
    pub fn measured(self) -> Result<Self> {
        let Encoding { code, scale_type, .. } = self.encoding;
        let [least, most] = match code.record().subscales {
            Some(Subscales { dtype: DType::E4M3, .. }) => {
                [self.magnitudes(Sidecar::Subscales, DType::E4M3)?[0], 448.0]
            }
            Some(level) => [1.0, f64::from(1 << level.stored_bits())],
            None => [1.0; 2],
        };
        let [smallest, largest] = self.magnitudes(Sidecar::Scales, scale_type)?;
        let largest_minimum =
            if code.has_minimums() { self.magnitudes(Sidecar::Zeros, DType::F16)?[1] } else { 0.0 };
        let ends = [smallest * least, largest * most].map(|scale| ScaleRange::of(code, scale_type, scale));
        let range = ends.into_iter().fold(ScaleRange::of_minimum(largest_minimum * most), Ord::min);
        Ok(Self { encoding: Encoding { range, ..self.encoding }, ..self })
    }

    /// The least magnitude above zero and the largest, with NaN above infinity, among the floats of `dtype` in
    /// `sidecar`. Both are zero if all are.
    fn magnitudes(&self, sidecar: Sidecar, dtype: DType) -> Result<[f64; 2]> {
        /// Magnitudes order as their bits do, and zero less one is the largest.
        fn ends<const BYTES: usize>(bytes: &[u8], widen: impl Fn([u8; BYTES]) -> u32) -> [u32; 2] {
            let (mut least, mut most) = (u32::MAX, 0);
            for &element in bytes.as_chunks().0 {
                let bits = widen(element) & u32::MAX >> (33 - 8 * BYTES);
                (least, most) = (least.min(bits.wrapping_sub(1)), most.max(bits));
            }
            [least.wrapping_add(1), most]
        }
        let ends = |bytes: &[u8]| match dtype.bytes() {
            1 => ends(bytes, |[byte]| byte.into()),
            2 => ends(bytes, |half| u16::from_le_bytes(half).into()),
            _ => ends(bytes, u32::from_le_bytes),
        };
        let stored = TensorView(self.sidecar(sidecar).expect("the format has this sidecar"));
        let ends = stored.with_host_bytes(|bytes| Ok(ends(bytes)))?;
        Ok(with_standard_floats(|| ends.map(|bits| element::read_f64(dtype, &bits.to_le_bytes()))))
    }
}
