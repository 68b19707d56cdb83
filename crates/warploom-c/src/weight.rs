//! Quantised weights.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use warploom::{Quantization, QuantizedWeight};

use crate::device::WarploomDevice;
use crate::status::{WarploomStatus, guard};
use crate::view::{WarploomShape, WarploomView, input, output};
use crate::{create, given, release, text};

/// A linear layer's [.., N, K] weight as codes of 2 to 8 bits with scales, in memory of its own on one device.
pub struct WarploomWeight(pub(crate) QuantizedWeight);

/// Quantises `weight` to a `format` such as "int4", "mxfp4", "fp8" or "q4_k". The result is on the same device. Each
/// `group_size` elements of a row share a scale, and 0 is the format's default. `zero_points` is true or false.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_weight_quantize(
    weight: Option<&WarploomView>,
    format: *const c_char,
    group_size: usize,
    zero_points: c_int,
    result: Option<&mut MaybeUninit<*mut WarploomWeight>>,
) -> WarploomStatus {
    create(result, || {
        let format = text(format, "format")?.parse::<Quantization>()?.zero_points(zero_points != 0);
        let format = if group_size == 0 { format } else { format.group_size(group_size) };
        QuantizedWeight::new(input(weight, "weight")?, format).map(WarploomWeight)
    })
}

/// Reads the layer called `name` from a quantised `checkpoint` (a folder or a GGUF file) onto `device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_weight_load(
    checkpoint: *const c_char,
    name: *const c_char,
    device: Option<&WarploomDevice>,
    result: Option<&mut MaybeUninit<*mut WarploomWeight>>,
) -> WarploomStatus {
    create(result, || {
        let device = &given(device, "device")?.0;
        let weight = warploom::files::load_quantized(text(checkpoint, "checkpoint")?, text(name, "name")?)?;
        weight.to_device(device).map(WarploomWeight)
    })
}

/// The type and the shape of the plain weight that `weight` stands for.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_weight_shape(
    weight: Option<&WarploomWeight>,
    result: Option<&mut MaybeUninit<WarploomShape>>,
) -> WarploomStatus {
    guard(|| {
        let weight = &given(weight, "weight")?.0;
        given(result, "result")?.write(WarploomShape::new(weight.dtype(), weight.shape()));
        Ok(())
    })
}

/// Writes the values that products see to `target`, which has the weight's type and shape, on any device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_weight_dequantize(
    weight: Option<&WarploomWeight>,
    target: Option<&WarploomView>,
) -> WarploomStatus {
    guard(|| {
        let plain = given(weight, "weight")?.0.to_device(&warploom::Device::cpu())?.dequantize()?;
        output(target, "target")?.copy_from(&plain)
    })
}

/// Releases the weight's memory, once the work that is queued on its stream has ended.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_weight_free(weight: Option<Box<WarploomWeight>>) {
    release(weight);
}
