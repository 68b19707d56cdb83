//! A program's launches, ready to queue.

use std::ptr;

use warploom_core::Result;
use warploom_kernel::{Argument, Kernel, Launch, Program};

use super::Context;
use super::api::Handle;
use crate::library::call;
use crate::{Bindings, Executable, Stream};

pub(super) struct Launches {
    context: Context,
    steps: Vec<Step>,
}

struct Step {
    function: Handle,
    blocks: u32,
    threads: u32,
    arguments: Vec<Argument>,
}

impl Launches {
    /// `function` gives a kernel's loaded code.
    pub(super) fn new(
        context: Context,
        program: &Program,
        function: impl Fn(&Kernel) -> Result<Handle>,
    ) -> Result<Self> {
        let step = |Launch { kernel, blocks, arguments, .. }: &Launch| {
            let (function, threads) = (function(kernel)?, kernel.threads());
            Ok(Step { function, blocks: *blocks, threads, arguments: arguments.clone() })
        };
        Ok(Self { context, steps: program.launches.iter().map(step).collect::<Result<_>>()? })
    }
}

impl Executable for Launches {
    unsafe fn launch(&mut self, bindings: &Bindings, stream: Stream) -> Result<()> {
        self.context.enter(|hip| {
            for &Step { function, blocks, threads, ref arguments } in &self.steps {
                // HIP reads as many bytes of each as the kernel's parameter has: the low ones.
                let mut values: Vec<_> =
                    arguments.iter().map(|argument| bindings.bits(argument).to_le_bytes()).collect();
                let mut pointers: Vec<_> = values.iter_mut().map(|value| value.as_mut_ptr().cast()).collect();
                let (pointers, extra) = (pointers.as_mut_ptr(), ptr::null_mut());
                // SAFETY: there is a pointer for each parameter, and HIP copies the values before it returns. The
                // caller answers for the buffers. The code object declares its own shared memory.
                unsafe {
                    call!(
                        hip,
                        ModuleLaunchKernel(
                            function, blocks, 1, 1, threads, 1, 1, 0, stream.0, pointers, extra
                        )
                    )?;
                }
            }
            Ok(())
        })
    }
}
