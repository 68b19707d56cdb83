//! Printers of a kernel as the code that a target's driver takes.

mod amdgpu;
mod ptx;
mod spirv;

use warploom_core::Result;

pub use spirv::ArgumentLayout;

use crate::{Capability, Isa, Kernel, Target};

/// The code of a kernel, in the form that [`Target::isa`] names. The kernel must have been built for that target.
pub fn emit(kernel: &Kernel, target: &Target) -> Result<Vec<u8>> {
    match target.isa {
        Isa::Ptx { sm } => ptx::emit(kernel, sm).map(String::into_bytes),
        Isa::Spirv(features) => spirv::emit(kernel, &features, float_widths(target)),
        Isa::AmdGpu { gfx } => amdgpu::emit(kernel, target, gfx).map(String::into_bytes),
    }
}

/// Whether a target has f16, f32 and f64.
fn float_widths(target: &Target) -> [bool; 3] {
    [target.has(Capability::F16Conversions), true, target.has(Capability::F64)]
}
