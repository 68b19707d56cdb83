//! Matrix products with their bias, activation and conversion fused in, on any GPU or on the CPU.
//!
//! Warploom generates a kernel for each kind of product and hands it to the GPU's driver, so it needs no
//! toolkit, neither to build nor to run.
//!
//! ```
//! use warploom::{Activation, Device, Matmul, Tensor};
//!
//! let device = Device::best()?;
//! let x = Tensor::from_slice(&device, &[1.0_f32, 2.0, 3.0], [1, 3])?;
//! let w = Tensor::from_slice(&device, &[1.0_f32, 0.0, 1.0, 0.0, -1.0, 0.0], [2, 3])?;
//! let bias = Tensor::from_slice(&device, &[0.5_f32, 0.5], [2])?;
//!
//! let y = Matmul::new(&x, w.t()).bias(&bias).activation(Activation::Relu).run()?;
//! assert_eq!(y.to_vec::<f32>()?, [4.5, 0.0]);
//! # Ok::<(), warploom::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Choose where to run | [`Device`] |
//! | Own data, or borrow it | [`Tensor`], [`TensorView`], [`TensorViewMut`] |
//! | Work on another library's buffers and stream | [`TensorView::from_raw_parts`], [`Device::with_stream`] |
//! | Multiply | [`Matmul`]; [`Prepared`] to launch often |
//! | Multiply by several weights in one launch, or add several products | [`Siblings`], [`Matmul::plus`] |
//! | Avoid a stall at the first call, or find a faster plan | [`Matmul::warmup`], [`Matmul::tune`] |
//! | Stop a long product on the CPU, or share another library's threads | [`interruptible`], [`use_openmp_of`] |
//! | Fuse your own expression, gating, reductions or a scatter | [`Expr`], [`Matmul::epilogue`] |
//! | Multiply in 4 or 8 bits, or by groups | [`QuantizedWeight`], [`Matmul::scales`], [`Matmul::groups`] |
//! | See what would run on a GPU that you do not have | [`Target`], [`TensorView::placeholder`] |
//! | Write a kernel of your own, and find its races | [`kernel`] |
//!
//! # Stability
//!
//! What these pages show keeps working in later releases. Hidden items and the crates beneath this one serve
//! Warploom itself, and may change. The only other crates in the interface are `half` 2 and, with the feature of
//! that name, `ndarray` 0.17.

#![deny(unsafe_code)]

#[expect(unsafe_code, reason = "a device may be lent a foreign stream")]
mod device;
#[cfg(feature = "files")]
#[expect(unsafe_code, reason = "files are mapped")]
pub mod files;
mod gpu;
#[expect(unsafe_code, reason = "only its author can vouch for a kernel")]
pub mod kernel;
mod kernel_sets;
#[expect(unsafe_code, reason = "products hand their tensors' addresses to the driver")]
mod matmul;
mod plan;
mod program_cache;
mod quantized;
mod route;
mod store;
#[expect(unsafe_code, reason = "views are addresses, some of them foreign")]
mod tensor;

pub use half::{bf16, f16};
pub use warploom_core::expression::Expr;
pub use warploom_core::{Activation, DType, Error, ErrorKind, Per, Result};
pub use warploom_cpu::{interruptible, use_openmp_of};

pub use device::{Device, DeviceInfo};
#[doc(hidden)]
pub use matmul::Replay;
pub use matmul::{Accuracy, Matmul, Prepared, Siblings, Simulation, Tuning, Weight};
pub use plan::{Candidate, EmittedKernel, Plan, Target};
pub use quantized::{Quantization, QuantizedView, QuantizedWeight, quantize_activations};
pub use route::{Routes, route};
pub use tensor::{Element, Tensor, TensorView, TensorViewMut};

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/serving.md")]
struct Serving;
