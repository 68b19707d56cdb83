//! Making a quantised weight, and undoing it. The host does both.

use std::slice::ChunksExactMut;

use warploom_core::{Scalar, element, ensure, error};
use warploom_cpu::{Quantizer, Row, with_standard_floats};

use super::{Encoding, Quantization, QuantizedView, QuantizedWeight, ScaleRange};
use crate::device::CPU;
use crate::tensor::{Layout, zeroed};
use crate::{DType, Result, Tensor, TensorView};

impl QuantizedWeight {
    /// Rounds each element of `weight`, which is `[.., N, K]` and finite, to its nearest code. The work is done
    /// by the host, and the result lies on the weight's device.
    pub fn new<'w>(weight: impl Into<TensorView<'w>>, format: Quantization) -> Result<Self> {
        let weight = weight.into();
        let (dtype, device) = (weight.dtype(), weight.0.device()?);
        let mut quantized = Self::zeros(Encoding::new(format, dtype, weight.shape())?)?;
        let encoding @ Encoding { code, group, has_zeros, scale_type, .. } = quantized.encoding;
        let (k, mut groups) = (encoding.sizes().2, zeroed::<(f32, u8)>(encoding.rows() * encoding.groups())?);
        weight.with_host_bytes(|source| {
            let results = quantized.packed_rows()?.zip(groups.chunks_exact_mut(encoding.groups()));
            let rows = source.chunks_exact(k * dtype.bytes() as usize).zip(results);
            let rows = rows.map(|(source, (packed, groups))| Row { source, packed, groups });
            Quantizer { code, group, has_zeros, scale_type }.run(dtype, k, rows)
        })?;
        if let Some(index) = groups.iter().position(|(scale, _)| !scale.is_finite()) {
            let row = index / encoding.groups();
            return Err(error!(
                Invalid,
                "row {row} of the weight holds a NaN, an infinity or a number beyond f32's range, which no code stands for"
            ));
        }
        quantized.set_groups(|row, group| groups[row * encoding.groups() + group])?;
        if device.is_cpu() { Ok(quantized) } else { quantized.to_device(device) }
    }

    /// Joins weights of one format and shape along a new first axis, as the experts of a grouped product.
    pub fn stack<'w>(weights: impl IntoIterator<Item = impl Into<QuantizedView<'w>>>) -> Result<Self> {
        let weights: Vec<QuantizedView> = weights.into_iter().map(Into::into).collect();
        let first = weights.first().ok_or_else(|| error!(Invalid, "there are no weights to stack"))?;
        let range = weights.iter().map(|it| it.encoding.range).fold(ScaleRange::Narrow, Ord::min);
        let encoding = Encoding { range, ..first.encoding };
        for (index, QuantizedView { encoding: other, .. }) in weights.iter().enumerate() {
            ensure!(
                !other.has_order,
                Unsupported,
                "weight {index} has an activation order, so it cannot be stacked"
            );
            ensure!(
                encoding.is_like(other),
                Invalid,
                "weight {index} is {other}, but the first is {}",
                first.encoding
            );
        }
        let weight = Layout::dense(first.dtype(), &[&[weights.len()], first.shape()].concat())?;
        let mut stacked = Self::zeros(Encoding { weight, ..encoding })?;
        for (index, weight) in weights.iter().enumerate() {
            for (target, part) in stacked.parts_mut()?.into_iter().zip(weight.parts_on_host()?) {
                target[index * part.len()..][..part.len()].copy_from_slice(&part);
            }
        }
        stacked.to_device(first.data.device()?)
    }

    /// A weight on the CPU that is still to be filled.
    pub(crate) fn zeros(encoding: Encoding) -> Result<Self> {
        Ok(Self { encoding, data: Tensor::zeros(&CPU, DType::U8, [encoding.parts().1])? })
    }

    /// The bytes of each part. One that the weight lacks has none.
    fn parts_mut(&mut self) -> Result<[&mut [u8]; 4]> {
        let range = |(start, layout): (usize, Layout)| start..start + layout.bytes();
        let ranges = self.encoding.parts().0.map(|part| part.map_or(0..0, range));
        Ok(self.data.as_bytes_mut()?.get_disjoint_mut(ranges).expect("the parts lie side by side"))
    }

    /// The packed codes of each row.
    pub(crate) fn packed_rows(&mut self) -> Result<ChunksExactMut<'_, u8>> {
        let (pitch, [codes, ..]) = (self.encoding.row_pitch(), self.parts_mut()?);
        Ok(codes.chunks_exact_mut(pitch))
    }

    /// Stores the scale and the zero point that `of` gives for each row and group.
    pub(crate) fn set_groups(&mut self, of: impl Fn(usize, usize) -> (f32, u8)) -> Result<()> {
        let (mut encoding, [_, scales, zeros, _]) = (self.encoding, self.parts_mut()?);
        with_standard_floats(|| {
            for (row, group) in encoding.rows_and_groups() {
                let ((scale, zero), place, dtype) =
                    (of(row, group), encoding.place(row, group), encoding.scale_type);
                element::write_f64(dtype, scale.into(), &mut scales[place * dtype.bytes() as usize..]);
                zeros.get_mut(place).into_iter().for_each(|stored| *stored = zero);
            }
        });
        encoding.range = encoding.range_of(scales);
        self.encoding = encoding;
        Ok(())
    }

    /// Says which column each code belongs to, if the encoding has an order.
    #[cfg(feature = "files")]
    pub(crate) fn set_order(&mut self, columns: &[i32]) -> Result<()> {
        let [.., order] = self.parts_mut()?;
        order.copy_from_slice(&bytemuck::cast_slice(columns)[..order.len()]);
        Ok(())
    }
}

impl Encoding {
    /// Where a group's scale and zero point lie in their parts.
    fn place(&self, row: usize, group: usize) -> usize {
        let n = self.sizes().1;
        (row / n * self.groups() + group) * self.group_pitch() + row % n
    }

    /// Each row's number with that of each of its groups.
    fn rows_and_groups(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let groups = self.groups();
        (0..self.rows()).flat_map(move |row| (0..groups).map(move |group| (row, group)))
    }

    /// The tightest range that holds all of a weight's stored `scales`. Their padding is zeros.
    fn range_of(&self, scales: &[u8]) -> ScaleRange {
        let Self { code, scale_type, .. } = *self;
        let range = |bytes| ScaleRange::of(code, scale_type, element::read_f64(scale_type, bytes));
        let scales = scales.chunks_exact(scale_type.bytes() as usize);
        with_standard_floats(|| scales.map(range).fold(ScaleRange::Narrow, Ord::min))
    }
}

impl QuantizedView<'_> {
    /// The same weight, with a description that says all that its scales allow. It reads them, so on a GPU it waits.
    ///
    /// A description that release 0.1.0 wrote says less, so some products with it take a slower kernel.
    pub fn measured(self) -> Result<Self> {
        let scales = TensorView(self.parts()[1].expect("every weight has scales"));
        let range = scales.with_host_bytes(|scales| Ok(self.encoding.range_of(scales)))?;
        Ok(Self { encoding: Encoding { range, ..self.encoding }, ..self })
    }

    fn parts_on_host(&self) -> Result<[Vec<u8>; 4]> {
        let [codes, scales, zeros, order] =
            self.parts().map(|part| part.map_or(Ok(Vec::new()), |part| TensorView(part).to_bytes()));
        Ok([codes?, scales?, zeros?, order?])
    }

    /// The weight that products see, on the same device: each code's value times its scale, rounded to the
    /// scale's type.
    pub fn dequantize(&self) -> Result<Tensor> {
        let (result, device) = (with_standard_floats(|| self.dequantize_on_host())?, self.data.device()?);
        if device.is_cpu() { Ok(result) } else { result.to_device(device) }
    }

    fn dequantize_on_host(&self) -> Result<Tensor> {
        let encoding @ Encoding { code, weight, scale_type, .. } = self.encoding;
        let [codes, scales, zeros, order] = self.parts_on_host()?;
        let (order, _) = order.as_chunks();
        let (k, size) = (encoding.sizes().2, weight.element_bytes());
        let mut result = Tensor::zeros(&CPU, weight.dtype, weight.shape())?;
        let rows =
            result.as_bytes_mut()?.chunks_exact_mut(k * size).zip(codes.chunks_exact(encoding.row_pitch()));
        for (row, (target, packed)) in rows.enumerate() {
            for group in 0..encoding.groups() {
                let place = encoding.place(row, group);
                let scale = element::read_f64(scale_type, &scales[place * scale_type.bytes() as usize..]);
                let zero = zeros.get(place).copied().unwrap_or(code.default_zero());
                let decode = |code_bits: u8| {
                    let (value, mut bytes) = (Scalar::Float(scale * code.value(code_bits, zero)), [0; 8]);
                    element::write(weight.dtype, element::round(scale_type, value), &mut bytes);
                    bytes
                };
                // A group of 4-bit codes has fewer values than members.
                let table: Option<[_; 16]> =
                    (code.bits() == 4).then(|| std::array::from_fn(|bits| decode(bits as u8)));
                for step in group * encoding.group..k.min((group + 1) * encoding.group) {
                    let bits = code.read(packed, step);
                    let bytes = table.as_ref().map_or_else(|| decode(bits), |table| table[usize::from(bits)]);
                    let column = order.get(step).map_or(step, |&column| u32::from_ne_bytes(column) as usize);
                    if column < k {
                        target[column * size..][..size].copy_from_slice(&bytes[..size]);
                    }
                }
            }
        }
        Ok(result)
    }
}
