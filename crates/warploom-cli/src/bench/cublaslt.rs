//! cuBLASLt's descriptors and its one product. The library is opened when the benchmark first asks for it.
//!
//! cuBLASLt is column-major, so it is given the transposed problem, Dᵀ = Bᵀ Aᵀ, on the same bytes.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::cublasComputeType_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::{self as Setting, *};
use cudarc::cublaslt::sys::cublasLtMatmulMatrixScale_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::cudaDataType_t::*;
use cudarc::cublaslt::sys::{self, cublasLtEpilogue_t as Epilogue, cublasStatus_t};
use warploom::{Activation, DType, Error, Result, Tensor};
use warploom_core::{Scalar, element, ensure, error};

use super::cuda::Stream;
use crate::suite::{Kind, Problem};

pub(super) type Algorithm = sys::cublasLtMatmulAlgo_t;

const WORKSPACE_BYTES: usize = 32 << 20;
const HEURISTICS: usize = 8;

fn failed(CublasError(status): CublasError) -> Error {
    error!(Unsupported, "cuBLASLt answered {status:?}")
}

fn bytes_of<T>(value: &T) -> (*const c_void, usize) {
    (from_ref(value).cast(), size_of::<T>())
}

/// A handle with the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> cublasStatus_t);

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle.
        _ = unsafe { (self.1)(self.0) };
    }
}

pub(super) struct Library {
    handle: Owned<sys::cublasLtContext>,
    workspace: Tensor,
    stream: sys::cudaStream_t,
}

impl Library {
    pub(super) fn open(stream: &Stream) -> Result<Self> {
        // SAFETY: opening the library has no preconditions.
        let is_present = unsafe { sys::is_culib_present() };
        ensure!(is_present, Unsupported, "cuBLASLt is not on the library path");
        Ok(Self {
            handle: Owned(result::create_handle().map_err(failed)?, sys::cublasLtDestroy),
            workspace: Tensor::zeros(&stream.device, DType::U8, [WORKSPACE_BYTES])?,
            stream: stream.handle().cast(),
        })
    }

    pub(super) fn version(&self) -> String {
        // SAFETY: the library is open.
        let version = unsafe { sys::cublasLtGetVersion() };
        format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)
    }
}

fn data_type(dtype: DType) -> Result<sys::cudaDataType> {
    Ok(match dtype {
        DType::F64 => CUDA_R_64F,
        DType::F32 | DType::TF32 => CUDA_R_32F,
        DType::F16 => CUDA_R_16F,
        DType::BF16 => CUDA_R_16BF,
        DType::E4M3 => CUDA_R_8F_E4M3,
        DType::E5M2 => CUDA_R_8F_E5M2,
        DType::I8 => CUDA_R_8I,
        DType::I32 => CUDA_R_32I,
        _ => return Err(error!(Unsupported, "cuBLASLt does not multiply {dtype}")),
    })
}

fn layout(
    dtype: DType,
    [batch, rows, columns]: [usize; 3],
) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
    let layout = result::create_matrix_layout(data_type(dtype)?, columns as u64, rows as u64, columns as i64);
    let layout = Owned(layout.map_err(failed)?, sys::cublasLtMatrixLayoutDestroy);
    if batch > 1 {
        let count = i32::try_from(batch).map_err(|_| error!(Unsupported, "cuBLASLt takes fewer batches"))?;
        let pitch = (rows * columns) as i64;
        for (attribute, (value, bytes)) in [
            (CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, bytes_of(&count)),
            (CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, bytes_of(&pitch)),
        ] {
            // SAFETY: the value is live and has that size.
            unsafe { result::set_matrix_layout_attribute(layout.0, attribute, value, bytes) }
                .map_err(failed)?;
        }
    }
    Ok(layout)
}

/// One problem, described to cuBLASLt.
pub(super) struct Product<'a> {
    library: &'a Library,
    problem: Problem,
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    /// Of our A, our B, and the addend and the output.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
}

impl<'a> Product<'a> {
    /// Refuses a problem whose epilogue cuBLASLt cannot name. `inputs` are any that a launch may be given.
    pub(super) fn new(library: &'a Library, problem: Problem, inputs: [u64; 6]) -> Result<Self> {
        let epilogue = match (problem.gated, problem.activation, problem.bias) {
            (_, None, false) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
            (_, None, true) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
            (false, Some(Activation::Relu), false) => Epilogue::CUBLASLT_EPILOGUE_RELU,
            (false, Some(Activation::Relu), true) => Epilogue::CUBLASLT_EPILOGUE_RELU_BIAS,
            (false, Some(Activation::GeluTanh), false) => Epilogue::CUBLASLT_EPILOGUE_GELU,
            (false, Some(Activation::GeluTanh), true) => Epilogue::CUBLASLT_EPILOGUE_GELU_BIAS,
            _ => return Err(error!(Unsupported, "cuBLASLt does not fuse {}", problem.epilogue())),
        };
        let (dtype, [a, b, ..]) = (problem.dtype, problem.shapes());
        let compute_type = match dtype {
            DType::F64 => CUBLAS_COMPUTE_64F,
            DType::TF32 => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ if dtype.is_float() => CUBLAS_COMPUTE_32F,
            _ => CUBLAS_COMPUTE_32I,
        };
        let layouts =
            [layout(dtype, a)?, layout(dtype, b)?, layout(dtype.output_type(), problem.output_shape())?];
        let operation =
            result::create_matmul_desc(compute_type, data_type(dtype.sum_type())?).map_err(failed)?;
        let product =
            Self { library, problem, operation: Owned(operation, sys::cublasLtMatmulDescDestroy), layouts };
        product.set(CUBLASLT_MATMUL_DESC_TRANSA, i32::from(problem.transposed[1]))?;
        product.set(CUBLASLT_MATMUL_DESC_TRANSB, i32::from(problem.transposed[0]))?;
        product.set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
        if problem.kind == Kind::Scaled {
            product.set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F)?;
            product.set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F)?;
        }
        product.point_to(inputs)?;
        Ok(product)
    }

    fn set<T>(&self, setting: Setting, value: T) -> Result<()> {
        let (value, bytes) = bytes_of(&value);
        // SAFETY: the value is live and has that size, which the library checks against the setting's.
        unsafe { result::set_matmul_desc_attribute(self.operation.0, setting, value, bytes) }.map_err(failed)
    }

    /// Gives it the addresses that belong to the description, and not to a launch.
    fn point_to(&self, [_, _, bias, _, of_a, of_b]: [u64; 6]) -> Result<()> {
        if self.problem.kind == Kind::Scaled {
            self.set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, of_b)?;
            self.set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, of_a)?;
        }
        if self.problem.bias { self.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias) } else { Ok(()) }
    }

    /// What the library's heuristics propose, of which there is at least one.
    pub(super) fn algorithms(&self) -> Result<Vec<Algorithm>> {
        let preference =
            Owned(result::create_matmul_pref().map_err(failed)?, sys::cublasLtMatmulPreferenceDestroy);
        let ([a, b, d], (limit, bytes)) = (&self.layouts, bytes_of(&(WORKSPACE_BYTES as u64)));
        let (mut found, mut count) =
            (Vec::<sys::cublasLtMatmulHeuristicResult_t>::with_capacity(HEURISTICS), 0);
        // SAFETY: the handles are live, and the library fills as many results as it counts, up to the capacity.
        unsafe {
            result::set_matmul_pref_attribute(
                preference.0,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                limit,
                bytes,
            )
            .map_err(failed)?;
            let (handle, operation, most) = (self.library.handle.0, self.operation.0, HEURISTICS as i32);
            sys::cublasLtMatmulAlgoGetHeuristic(
                handle,
                operation,
                b.0,
                a.0,
                d.0,
                d.0,
                preference.0,
                most,
                found.as_mut_ptr(),
                &mut count,
            )
            .result()
            .map_err(failed)?;
            found.set_len(count as usize);
        }
        found.retain(|result| result.state == cublasStatus_t::CUBLAS_STATUS_SUCCESS);
        ensure!(!found.is_empty(), Unsupported, "cuBLASLt has no kernel for it");
        Ok(found.iter().map(|result| result.algo).collect())
    }

    /// Queues the product.
    ///
    /// # Safety
    ///
    /// The addresses are those of the problem's operands and output on the library's device and stream.
    pub(super) unsafe fn launch(
        &self,
        algorithm: &Algorithm,
        inputs @ [a, b, _, add, ..]: [u64; 6],
        output: u64,
    ) -> Result<()> {
        self.point_to(inputs)?;
        let scale = |number| {
            let (dtype, mut bytes) = (self.problem.dtype.sum_type(), [0; 8]);
            element::write(dtype, Scalar::Integer(number), &mut bytes[..dtype.bytes() as usize]);
            u64::from_ne_bytes(bytes)
        };
        let (alpha, beta) = (scale(1), scale(self.problem.add.into()));
        let [a, b, c, d] = [a, b, if self.problem.add { add } else { output }, output]
            .map(|address| null_mut::<c_void>().with_addr(address as usize));
        let ([a_layout, b_layout, d_layout], Library { handle, workspace, stream }) =
            (&self.layouts, self.library);
        // SAFETY: the handles are live, and the caller vouches for the addresses.
        unsafe {
            result::matmul(
                handle.0,
                self.operation.0,
                from_ref(&alpha).cast(),
                from_ref(&beta).cast(),
                b,
                b_layout.0,
                a,
                a_layout.0,
                c,
                d_layout.0,
                d,
                d_layout.0,
                algorithm,
                workspace.view().as_ptr().cast_mut(),
                WORKSPACE_BYTES,
                *stream,
            )
        }
        .map_err(failed)
    }
}
