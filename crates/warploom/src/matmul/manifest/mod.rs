//! A product's manifest: its program, with the buffers and scalars named as the caller knows them.

#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};

use warploom_core::Slot;

use super::call::Source;
use super::{Matmul, Role, alignment};
use crate::files::Manifest;
use crate::files::manifest::{Access, Bindings, BufferEntry};
use crate::tensor::{Layout, Region};
use crate::{DType, Result, Target};

/// A tensor that the caller allocates. A program may bind several parts of one, such as the halves of a gated weight.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Whole {
    A,
    B,
    /// A result, by its place among the results.
    Output(usize),
    /// An index into [`Matmul::operands`].
    Operand(usize),
}

impl Matmul<'_> {
    /// The kernels that would run on `target`, with all that another program needs to launch them. It takes inputs with
    /// the layouts and alignments of this product's, and contiguous results. Needs the `files` feature.
    ///
    /// ```
    /// use warploom::{DType, Matmul, TensorView};
    ///
    /// let a = TensorView::placeholder(DType::BF16, [4096, 4096])?;
    /// let manifest = Matmul::new(a, a.t()).manifest(&"sm_90a".parse()?)?;
    /// assert_eq!(manifest.kernels()[0].name, "gemm");
    /// assert!(manifest.to_json(&["gemm.ptx"])?.contains("tensor_map"));
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn manifest(&self, target: &Target) -> Result<Manifest> {
        let outputs = self.fresh_outputs()?;
        let mut call = self.lower_all(&outputs[0], &outputs[1..])?;
        let region = |whole| match whole {
            Whole::A => &self.a,
            Whole::B => &self.b,
            Whole::Output(index) => &outputs[index],
            Whole::Operand(index) => &self.operands[index].1,
        };
        let inputs = call.sources.iter().map(|&source| self.whole_of(source));
        let first = [Whole::A, Whole::B, Whole::Output(0)].into_iter();
        let wholes: Vec<_> = first.chain(inputs).chain((1..outputs.len()).map(Whole::Output)).collect();

        // A part may happen to be better aligned than its whole, which is all that the launcher is held to.
        let mut addresses = wholes.iter().map(|&whole| region(whole).address);
        call.problem.change_matrices(|_, matrix| {
            let of_whole = alignment(addresses.next().expect("each matrix is bound"), matrix.dtype);
            matrix.alignment = matrix.alignment.min(of_whole);
        });

        let distinct = Vec::from_iter(BTreeSet::from_iter(wholes.iter().copied()));
        let buffers = distinct.iter().map(|&whole| self.buffer(whole, region(whole)));
        let buffers = with_distinct_names(buffers.collect::<Result<_>>()?);
        let place = |(whole, address): (&Whole, u64)| {
            let index = distinct.binary_search(whole).expect("every whole is listed");
            (buffers[index].name.clone(), address.wrapping_sub(region(*whole).address).cast_signed())
        };
        let tensors = self.tensors(&outputs[0], &outputs[1..]);
        let places = wholes.iter().zip(call.addresses(&tensors)).map(place).collect();

        let (compiled, _) = self.compile(&*self.expression()?, outputs[0].layout.dtype)?;
        let scalars = compiled.scalar_names.into_iter().zip(call.scalar_bits()).collect();
        let (plan, program) = self.planned(&call.problem, target)?;
        Manifest::new(target, plan, program, Bindings { buffers, places, scalars })
    }

    /// The tensor in which `source` lies. A quantised weight's sidecars and order follow its codes.
    fn whole_of(&self, source: Source) -> Whole {
        match source {
            Source::Output => Whole::Output(0),
            Source::HalfOfB(_) => Whole::B,
            Source::Given(index) | Source::HalfOf(index, _) => match self.operands[index].0 {
                Role::OfWeight(
                    Slot::Scales(_, 1) | Slot::Zeros(_, 1) | Slot::Subscales(_, 1) | Slot::HighBits(_, 1),
                ) => Whole::Operand(self.given(&Role::Up).expect("a second weight was given").0),
                Role::OfWeight(_) => Whole::B,
                _ => Whole::Operand(index),
            },
        }
    }

    /// The description of `whole`, which starts where `region` does.
    fn buffer(&self, whole: Whole, region: &Region) -> Result<BufferEntry> {
        let [of_b, of_up] = self.settings.encodings;
        let (name, access, encoding) = match whole {
            Whole::A => ("a".into(), Access::Read, None),
            Whole::B => ("b".into(), Access::Read, of_b),
            Whole::Output(0) if self.settings.adds_in_place => ("out".into(), Access::ReadWrite, None),
            Whole::Output(0) => ("out".into(), Access::Write, None),
            Whole::Output(index) => (format!("out{index}"), Access::Write, None),
            Whole::Operand(index) => match &self.operands[index].0 {
                Role::Ends | Role::KEnds => ("offsets".into(), Access::Read, None),
                role => (role.name().into(), Access::Read, of_up.filter(|_| *role == Role::Up)),
            },
        };
        let layout = encoding.map_or(Ok(region.layout), |it| Layout::dense(DType::U8, &[it.parts().1]))?;
        Ok(BufferEntry {
            name,
            access,
            dtype: layout.dtype.to_string(),
            shape: layout.shape().to_vec(),
            strides: layout.strides().to_vec(),
            bytes: layout.span().end,
            alignment: alignment(region.address, layout.dtype),
            quantization: encoding.map(|encoding| encoding.to_string()),
        })
    }
}

/// Adds underscores to each name that an earlier buffer has, since an epilogue may call its operand `a` or `out`.
fn with_distinct_names(mut buffers: Vec<BufferEntry>) -> Vec<BufferEntry> {
    let mut taken = HashSet::from([Manifest::SCRATCH.to_owned()]);
    for BufferEntry { name, .. } in &mut buffers {
        while !taken.insert(name.clone()) {
            name.push('_');
        }
    }
    buffers
}
