//! Compiling kernels, and launching them.

use std::ffi::{CString, c_void};
use std::ptr::{from_mut, null, null_mut, without_provenance_mut};

use warploom_core::{Error, Result, error};
use warploom_kernel::{Argument, Builder, Kernel, Launch, Swizzle, Target, TensorMap, emit};

use super::context::Context;
use super::driver::{
    ArgumentBytes, Driver, FUNCTION_MAX_DYNAMIC_SHARED_BYTES, Handle, JIT_ERROR_LOG, JIT_ERROR_LOG_BYTES,
    LaunchAttribute, LaunchConfig,
};
use crate::library::{call, text};
use crate::{Bindings, Executable, Stream};

/// A compiled kernel. Its module is never unloaded: a captured graph may refer to it for as long as it likes.
#[derive(Clone, Copy)]
pub(super) struct Function {
    handle: Handle,
    threads: u32,
}

fn c_string(text: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(text).map_err(|_| error!(Internal, "a kernel's text holds a zero byte"))
}

/// Compiles PTX, or fetches it from the driver's own cache on disk.
pub(super) fn load_module(context: Context, ptx: Vec<u8>) -> Result<Handle> {
    let (ptx, _entered) = (c_string(ptx)?, context.enter_primary()?);
    let (mut module, mut log) = (Handle::default(), [0_u8; 2048]);
    let mut options = [JIT_ERROR_LOG, JIT_ERROR_LOG_BYTES];
    let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), without_provenance_mut(log.len() - 1)];
    // SAFETY: each option has its value, and the log is as long as they say.
    let loaded = unsafe {
        call!(
            context.driver,
            cuModuleLoadDataEx(&mut module, ptx.as_ptr(), 2, options.as_mut_ptr(), values.as_mut_ptr())
        )
    };
    loaded.map(|()| module).map_err(|error| match text(&log).lines().next() {
        Some(cause) => Error::new(error.kind(), format!("{error} ({cause})")),
        None => error,
    })
}

impl Function {
    pub(super) fn compile(context: Context, kernel: &Kernel, target: &Target) -> Result<Self> {
        let module = load_module(context, emit::emit(kernel, target)?)?;
        let (name, _entered) = (c_string(kernel.name())?, context.enter_primary()?);
        // A launch may reserve more shared memory than its kernel uses.
        let (mut handle, most) = (Handle::default(), target.hardware.shared_per_block);
        // SAFETY: the module is loaded, and the name ends with a zero.
        unsafe {
            call!(context.driver, cuModuleGetFunction(&mut handle, module, name.as_ptr()))?;
            call!(
                context.driver,
                cuFuncSetAttribute(handle, FUNCTION_MAX_DYNAMIC_SHARED_BYTES, most as i32)
            )?;
        }
        Ok(Self { handle, threads: kernel.threads() })
    }
}

/// The most blocks in a cluster, if each takes a whole SM. No attribute of the device tells: a MIG slice may have
/// fewer SMs in a GPC than the 8 that every whole GPU has.
pub(super) fn largest_cluster(context: Context, target: &Target) -> Result<u32> {
    let k = Builder::new("cluster_probe", target, target.hardware.max_threads);
    k.shared("all", target.hardware.shared_per_block, 16);
    let Function { handle, threads, .. } = Function::compile(context, &k.finish(1)?.kernel, target)?;
    let config = LaunchConfig {
        grid: [target.hardware.max_cluster, 1, 1],
        block: [threads, 1, 1],
        shared_bytes: target.hardware.shared_per_block,
        stream: Handle::default(),
        attributes: null(),
        attribute_count: 0,
    };
    let (mut blocks, _entered) = (0, context.enter_primary()?);
    // SAFETY: the function is loaded, and the call writes one integer.
    unsafe { call!(context.driver, cuOccupancyMaxPotentialClusterSize(&mut blocks, handle, &config))? };
    Ok(blocks as u32)
}

/// One argument, in the form that the driver copies at each launch.
struct PackedArgument {
    argument: Argument,
    bytes: ArgumentBytes,
    /// The base that `bytes` has, if it is an encoded tensor map.
    encoded_for: Option<u64>,
}

impl PackedArgument {
    fn bind(&mut self, driver: &Driver, bindings: &Bindings) -> Result<()> {
        let bits = bindings.bits(&self.argument);
        match &self.argument {
            Argument::TensorMap(_) if self.encoded_for == Some(bits) => {}
            Argument::TensorMap(map) => {
                self.bytes = encode(driver, map, bits)?;
                self.encoded_for = Some(bits);
            }
            // CUDA's hosts are little-endian, so a 32-bit parameter finds the low bits.
            _ => self.bytes.0[0] = bits,
        }
        Ok(())
    }
}

fn encode(driver: &Driver, map: &TensorMap, base: u64) -> Result<ArgumentBytes> {
    const NO_INTERLEAVE: u32 = 0;
    const PROMOTE_TO_128_BYTES: u32 = 2;
    const FILL_WITH_ZEROS: u32 = 0;
    // Unsigned integers of each width, which TMA moves as they are.
    let element_type = match map.element_bytes {
        1 => 0,
        2 => 1,
        4 => 2,
        _ => 4,
    };
    let swizzle = match map.swizzle {
        Swizzle::None => 0,
        Swizzle::Bytes32 => 1,
        Swizzle::Bytes64 => 2,
        Swizzle::Bytes128 => 3,
    };
    let mut encoded = ArgumentBytes::default();
    // SAFETY: the builder checked that the lists have the lengths that the number of axes implies.
    unsafe {
        call!(
            driver,
            cuTensorMapEncodeTiled(
                &mut encoded,
                element_type,
                map.sizes.len() as u32,
                base,
                map.sizes.as_ptr(),
                map.strides.as_ptr(),
                map.box_sizes.as_ptr(),
                [1; TensorMap::MAX_AXES].as_ptr(),
                NO_INTERLEAVE,
                swizzle,
                PROMOTE_TO_128_BYTES,
                FILL_WITH_ZEROS,
            )
        )
    }
    .map_err(|error| Error::new(error.kind(), format!("{error}, for {map:?} at {base:#x}")))?;
    Ok(encoded)
}

/// One launch of a program.
pub(super) struct Step {
    function: Function,
    blocks: u32,
    shared_bytes: u32,
    attributes: Vec<LaunchAttribute>,
    slots: Vec<PackedArgument>,
}

impl Step {
    pub(super) fn new(function: Function, launch: &Launch, target: &Target) -> Self {
        let slot = |argument| PackedArgument { argument, bytes: ArgumentBytes::default(), encoded_for: None };
        let dependent = launch.is_dependent.then_some(LaunchAttribute::DEPENDENT);
        let cluster = (launch.cluster > 1).then(|| LaunchAttribute::cluster(launch.cluster));
        Self {
            function,
            blocks: launch.blocks,
            shared_bytes: launch.reserved_shared_bytes(&target.hardware),
            attributes: dependent.into_iter().chain(cluster).collect(),
            slots: launch.arguments.iter().cloned().map(slot).collect(),
        }
    }
}

pub(super) struct Steps {
    pub context: Context,
    pub steps: Vec<Step>,
}

impl Executable for Steps {
    unsafe fn launch(&mut self, bindings: &Bindings, stream: Stream) -> Result<()> {
        let (driver, _entered) = (self.context.driver, self.context.enter(stream)?);
        for Step { function, blocks, shared_bytes, attributes, slots } in &mut self.steps {
            slots.iter_mut().try_for_each(|slot| slot.bind(driver, bindings))?;
            let mut arguments: Vec<_> = slots.iter_mut().map(|slot| from_mut(&mut slot.bytes)).collect();
            let config = LaunchConfig {
                grid: [*blocks, 1, 1],
                block: [function.threads, 1, 1],
                shared_bytes: *shared_bytes,
                stream: Handle(stream.0),
                attributes: attributes.as_ptr(),
                attribute_count: attributes.len() as u32,
            };
            // SAFETY: there is an argument for each parameter, and the caller vouches for the memory that they name.
            unsafe {
                call!(driver, cuLaunchKernelEx(&config, function.handle, arguments.as_mut_ptr(), null_mut()))?
            };
        }
        Ok(())
    }
}
