//! From a plain weight to a quantised one and back, on the device that holds it.

use warploom_core::quantized::Storage;
use warploom_core::{Matrix, Sidecar, element, ensure, error};
use warploom_kernel::{Program, Target};

use super::{Encoding, Quantization, QuantizedView, QuantizedWeight, ScaleRange, is_weight_type};
use crate::device::CPU;
use crate::matmul::{alignment, shared_device};
use crate::program_cache::ProgramCache;
use crate::tensor::Region;
use crate::{DType, Device, Result, Tensor, TensorView, TensorViewMut};

/// A kernel that converts a weight of this storage, from or to a plain matrix.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Conversion {
    Quantize(Storage, Matrix),
    /// The last field is the type and the number of the row indices, if only some rows are wanted.
    Dequantize(Storage, Matrix, Option<(DType, u64)>),
}

impl Conversion {
    fn program(&self, target: &Target) -> Result<Program> {
        match self {
            Self::Quantize(storage, plain) => warploom_gemm::quantize_weight(storage, plain, target),
            Self::Dequantize(storage, plain, rows) => {
                warploom_gemm::dequantize_weight(storage, plain, *rows, target)
            }
        }
    }

    /// Queues the conversion on `device`, which is a GPU.
    ///
    /// # Safety
    ///
    /// `buffers` are the weight's data, the plain matrix and any indices. Nothing else uses the one that is written.
    #[expect(unsafe_code, reason = "it launches a kernel on the tensors' addresses")]
    unsafe fn launch(self, device: &Device, buffers: &[u64]) -> Result<()> {
        static PROGRAMS: ProgramCache<Conversion> = ProgramCache::new();
        let gpu = device.gpu.expect("the host converts without kernels");
        let program = PROGRAMS.get(gpu, self, Self::program)?;
        // SAFETY: the caller's promise.
        unsafe { program.launch(buffers, &[], None, device.stream) }
    }
}

/// The rows of `k` elements that make up `region`, which is contiguous.
fn rows_of(region: &Region, k: usize) -> Matrix {
    let dtype = region.layout.dtype;
    Matrix {
        dtype,
        strides: [k as i64, 1],
        batch_strides: Vec::new(),
        alignment: alignment(region.address, dtype),
    }
}

impl QuantizedWeight {
    /// Quantises `weight`, which is `[.., N, K]` and finite. Each group gets the scale, of up to 16 that are tried,
    /// under which its nearest codes have the least squared error.
    ///
    /// The result lies on the weight's device, and is the same on any. A GPU does the work itself, unless the weight is
    /// f64, or the format has minimums, subscales, a table or a high plane. This waits for it.
    #[expect(unsafe_code, reason = "it launches a kernel on the tensors' addresses")]
    pub fn new<'w>(weight: impl Into<TensorView<'w>>, format: Quantization) -> Result<Self> {
        let weight = weight.into();
        let (dtype, device) = (weight.dtype(), weight.0.device()?);
        let encoding = Encoding::new(format, dtype, weight.shape())?;
        let storage = encoding.storage();
        let is_on_gpu =
            !device.is_cpu() && is_weight_type(dtype) && warploom_gemm::can_quantize(storage.code);
        let mut data = Tensor::zeros(if is_on_gpu { device } else { &CPU }, DType::U8, [encoding.parts().1])?;
        if is_on_gpu {
            let copy = (!weight.is_contiguous()).then(|| weight.to_device(device)).transpose()?;
            let plain = copy.as_ref().map_or(weight, Tensor::view).0;
            let conversion = Conversion::Quantize(storage, rows_of(&plain, storage.shape[2]));
            // SAFETY: the data is new, and has the encoding's size.
            unsafe { conversion.launch(device, &[data.view_mut().0.address, plain.address]) }?;
        } else {
            let bytes = data.as_bytes_mut()?;
            weight
                .with_host_bytes(|source| warploom_cpu::quantize_weight(&storage, (dtype, source), bytes))?;
        }
        let unmeasured = Self { encoding, data };
        let quantized = Self { encoding: unmeasured.view().measured()?.encoding, ..unmeasured };
        if quantized.encoding.range == ScaleRange::Any {
            quantized.expect_finite_scales()?;
        }
        quantized.moved_to(device)
    }

    fn expect_finite_scales(&self) -> Result<()> {
        let storage = self.encoding.storage();
        self.data.view().with_host_bytes(|data| {
            let has_nan = |&row: &usize| {
                let (dtype, mut places) = storage.places(Sidecar::Scales, row).expect("every weight has scales");
                places.any(|place| element::read_f64(dtype, &data[place..]).is_nan())
            };
            let Some(row) = (0..storage.rows()).find(has_nan) else { return Ok(()) };
            let range = if storage.scale_type() == DType::F16 { storage.code.record().name } else { "f32" };
            Err(error!(
                Invalid,
                "row {row} of the weight holds a NaN, an infinity or a number beyond {range}'s range, which no code stands for"
            ))
        })
    }

    /// This weight, copied to `device` unless it is there.
    pub(super) fn moved_to(self, device: &Device) -> Result<Self> {
        if self.data.device() == device { Ok(self) } else { self.to_device(device) }
    }
}

impl QuantizedView<'_> {
    /// The weight that products see, on the same device.
    pub fn dequantize(&self) -> Result<Tensor> {
        let mut weight = Tensor::uninitialised(self.data.device()?, self.encoding.weight)?;
        self.dequantize_into(None, &mut weight)?;
        Ok(weight)
    }

    /// Writes the weight that products see to `output`, which is contiguous and may have any type. On a GPU, for f16,
    /// bf16 or f32, this is one kernel that is queued on the stream.
    ///
    /// With `rows`, contiguous i32 or i64 on the same device, `output` has their shape and then K, and gets only those
    /// rows, as from an embedding. They count through all the weight's matrices, and one that it lacks is zeros.
    #[expect(unsafe_code, reason = "it launches a kernel on the tensors' addresses")]
    pub fn dequantize_into<'o>(
        &self,
        rows: Option<TensorView>,
        output: impl Into<TensorViewMut<'o>>,
    ) -> Result<()> {
        let (mut output, storage) = (output.into(), self.encoding.storage());
        let (dtype, k) = (output.dtype(), storage.shape[2]);
        let shape = rows.map_or_else(|| self.shape().to_vec(), |rows| [rows.shape(), &[k]].concat());
        let fits = output.shape() == shape && output.is_contiguous();
        ensure!(fits, Invalid, "the output is {}, but must be contiguous {shape:?}", output.0.layout);
        if let Some(rows) = rows {
            let fits = matches!(rows.dtype(), DType::I32 | DType::I64) && rows.is_contiguous();
            ensure!(fits, Invalid, "rows is {}, but must be contiguous i32 or i64", rows.0.layout);
        }
        let inputs =
            || [("the weight", &self.data)].into_iter().chain(rows.iter().map(|rows| ("rows", &rows.0)));
        let is_apart = inputs().all(|(_, input)| !input.spans_meet(&output.0));
        ensure!(is_apart, Invalid, "the output overlaps the weight or the rows; give it its own memory");
        let device = shared_device(inputs().chain([("the output", &output.0)]))?;
        if shape.contains(&0) {
            Ok(())
        } else if device.is_cpu() {
            self.dequantize_on_host(rows, dtype, output.into_bytes()?)
        } else if is_weight_type(dtype) {
            let indices = rows.map(|rows| (rows.dtype(), rows.0.layout.count() as u64));
            let buffers =
                [self.data, output.0].into_iter().chain(rows.map(|rows| rows.0)).map(|it| it.address);
            let conversion = Conversion::Dequantize(storage, rows_of(&output.0, k), indices);
            // SAFETY: the output came from a mutable view, and each buffer has the layout that was checked above.
            unsafe { conversion.launch(device, &Vec::from_iter(buffers)) }
        } else {
            let mut on_host = Tensor::zeros(&CPU, dtype, &shape)?;
            self.dequantize_on_host(rows, dtype, on_host.as_bytes_mut()?)?;
            output.copy_from_bytes(on_host.as_bytes()?)
        }
    }

    fn dequantize_on_host(&self, rows: Option<TensorView>, dtype: DType, target: &mut [u8]) -> Result<()> {
        let indices = rows.map(|rows| rows.to_bytes().map(|bytes| (rows.dtype(), bytes))).transpose()?;
        let source = |row: usize| {
            let Some((dtype, bytes)) = &indices else { return row };
            let index = element::read(*dtype, &bytes[row * dtype.bytes() as usize..]).bits(DType::I64);
            index.try_into().unwrap_or(usize::MAX)
        };
        let storage = self.encoding.storage();
        self.data()
            .with_host_bytes(|data| warploom_cpu::dequantize_weight(&storage, data, &source, (dtype, target)))
    }
}
