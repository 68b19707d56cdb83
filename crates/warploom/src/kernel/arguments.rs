//! What one run of an author's kernel is bound to.

use warploom_core::{ensure, error};
use warploom_kernel::{Address, Argument, Buffer, Launch, Parameter, TensorMap, Type};

use super::replica::Replica;
use crate::tensor::Region;
use crate::{Device, Element, Result, TensorView, TensorViewMut};

/// The tensors and scalars of one run. Each kind is numbered from 0 in the order given, for
/// [`Builder::tensor`](super::Builder::tensor) and [`Builder::scalar`](super::Builder::scalar).
#[derive(Debug, Default)]
#[must_use]
pub struct Arguments<'a> {
    tensors: Vec<(&'a str, Bound<'a>)>,
    pub(super) scalars: Vec<u64>,
    /// The type of each scalar, if a register holds it as it is.
    types: Vec<Option<Type>>,
}

#[derive(Debug)]
enum Bound<'a> {
    Input(TensorView<'a>),
    Output(TensorViewMut<'a>),
}

impl<'a> Arguments<'a> {
    /// No arguments.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor that the kernel only reads. Findings call it by `name`.
    pub fn input(mut self, name: &'a str, tensor: impl Into<TensorView<'a>>) -> Self {
        self.tensors.push((name, Bound::Input(tensor.into())));
        self
    }

    /// Adds a contiguous tensor that the kernel may read and write.
    pub fn output(mut self, name: &'a str, tensor: impl Into<TensorViewMut<'a>>) -> Self {
        self.tensors.push((name, Bound::Output(tensor.into())));
        self
    }

    /// Adds an `i32`, `u32`, `i64`, `f32` or `f64`.
    pub fn scalar<T: Element>(mut self, number: T) -> Self {
        let mut bits = [0; 8];
        bits[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&number));
        self.scalars.push(u64::from_le_bytes(bits));
        self.types.push((size_of::<T>() >= 4).then(|| Type::holding(T::DTYPE)));
        self
    }

    pub(super) fn names(&self) -> Vec<&'a str> {
        self.tensors.iter().map(|(name, _)| *name).collect()
    }

    pub(super) fn regions(&self) -> impl Iterator<Item = &Region<'a>> {
        self.tensors.iter().map(|(_, bound)| match bound {
            Bound::Input(TensorView(region)) | Bound::Output(TensorViewMut(region)) => region,
        })
    }

    /// The address of a copy of each tensor.
    pub(super) fn copy_to(&self, replica: &mut Replica) -> Result<Vec<u64>> {
        let copy = |(_, bound): &(_, Bound)| match bound {
            Bound::Input(TensorView(region)) => replica.copy_input(region),
            Bound::Output(TensorViewMut(region)) => replica.copy(region),
        };
        self.tensors.iter().map(copy).collect()
    }

    /// Each output, with its index among the tensors.
    pub(super) fn outputs(&mut self) -> impl Iterator<Item = (usize, TensorViewMut<'_>)> {
        self.tensors.iter_mut().enumerate().filter_map(|(index, (_, bound))| match bound {
            Bound::Input(_) => None,
            Bound::Output(view) => Some((index, view.into())),
        })
    }

    /// The device and the stream that all the tensors share.
    pub(super) fn device(&self) -> Result<&'a Device> {
        let first = self.regions().next().ok_or_else(|| error!(Invalid, "a launch needs a tensor"))?;
        let device = first.device()?;
        for (name, region) in self.names().into_iter().zip(self.regions()) {
            let its = region.device()?;
            ensure!(its == device, Invalid, "{name} is on {its}, but the first tensor is on {device}");
            ensure!(
                its.stream == device.stream,
                Invalid,
                "{name} is on another stream than the first tensor"
            );
        }
        Ok(device)
    }

    /// Refuses arguments that are not what a launch's parameters ask for.
    pub(super) fn expect_all_of(&self, launch: &Launch) -> Result<()> {
        for (name, bound) in &self.tensors {
            let is_scattered = matches!(bound, Bound::Output(view) if !view.is_contiguous());
            ensure!(!is_scattered, Invalid, "the output {name} must be contiguous");
        }
        for (argument, &parameter) in launch.arguments.iter().zip(launch.kernel.parameters()) {
            match (argument, parameter) {
                (
                    &Argument::Address(Address { buffer: Buffer::Bound(index), .. })
                    | &Argument::TensorMap(TensorMap {
                        base: Address { buffer: Buffer::Bound(index), .. },
                        ..
                    }),
                    _,
                ) => {
                    let given = self.tensors.len();
                    ensure!(index < given, Invalid, "the kernel uses tensor {index}, but {given} are given");
                }
                (&Argument::Scalar(index), Parameter::Value(ty)) => {
                    let stored = if ty == Type::U64 { Type::I64 } else { ty };
                    let is_given = self.types.get(index) == Some(&Some(stored));
                    ensure!(is_given, Invalid, "the kernel's scalar {index} must be given, as {stored}");
                }
                _ => {}
            }
        }
        Ok(())
    }
}
