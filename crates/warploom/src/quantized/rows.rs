//! A new weight from rows of others, with every code and scale as it was.

use warploom_core::{Sidecar, ensure};

use super::{Encoding, QuantizedView, QuantizedWeight};
use crate::Result;
use crate::tensor::Layout;

impl QuantizedWeight {
    /// A weight of this `shape` whose rows, through all its matrices, are `rows` of `weights`. Those are numbered in
    /// the same way, and on through one weight after another. The weights are on the CPU, and of one format and shape.
    ///
    /// Checkpoints need this where they store a model's rows in another order, or each expert's gate and up apart.
    ///
    /// ```
    /// use warploom::{DType, Device, Quantization, QuantizedWeight, Tensor};
    ///
    /// let w = QuantizedWeight::new(&Tensor::random(&Device::cpu(), DType::F32, [2, 32], 1)?, Quantization::INT4)?;
    /// let swapped = QuantizedWeight::take_rows(&[w.view()], &[1, 0], &[2, 32])?;
    /// assert_eq!(swapped.dequantize()?.to_vec::<f32>()?[..32], w.dequantize()?.to_vec::<f32>()?[32..]);
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn take_rows(weights: &[QuantizedView], rows: &[usize], shape: &[usize]) -> Result<Self> {
        let source = Encoding::shared_by(weights)?;
        let (layout, k) = (Layout::dense(source.weight.dtype, shape)?, source.sizes().2);
        let fits = shape.len() >= 2
            && shape.last() == Some(&k)
            && !rows.is_empty()
            && layout.count() == rows.len() * k;
        ensure!(fits, Invalid, "{} rows of {k} do not make a weight of shape {shape:?}", rows.len());
        let count = weights.len() * source.rows();
        ensure!(rows.iter().all(|&row| row < count), Invalid, "the weights have only {count} rows");
        let keeps_order = !source.has_order || weights.len() == 1 && shape.len() == 2;
        ensure!(keeps_order, Unsupported, "weights with an activation order cannot be joined");

        let mut taken = Self::zeros(Encoding { weight: layout, ..source })?;
        let (from, to) = (source.storage(), taken.encoding.storage());
        let data = weights.iter().map(|weight| weight.data().as_bytes()).collect::<Result<Vec<_>>>()?;
        let target = taken.data.as_bytes_mut()?;
        let mut copy = |data: &[u8], from: usize, to: usize, bytes: usize| {
            target[to..][..bytes].copy_from_slice(&data[from..][..bytes]);
        };
        for (new, &row) in rows.iter().enumerate() {
            let (data, old) = (data[row / from.rows()], row % from.rows());
            copy(data, old * from.row_pitch, new * to.row_pitch, to.row_pitch);
            for sidecar in Sidecar::ALL {
                if let Some(((dtype, old), (_, new))) = from.places(sidecar, old).zip(to.places(sidecar, new))
                {
                    old.zip(new).for_each(|(old, new)| copy(data, old, new, dtype.bytes() as usize));
                }
            }
        }
        if let Some((old, new)) = from.order.zip(to.order) {
            copy(data[0], old, new, k * size_of::<i32>());
        }
        Ok(taken)
    }
}
