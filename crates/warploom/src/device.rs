//! Where tensors live and products run.

use std::ffi::c_void;
use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use warploom_core::error;
use warploom_driver::{Api, Description, Stream};

use crate::gpu::Gpu;
use crate::{Error, Result, Target};

/// The CPU, a GPU or a simulated GPU, and the stream on which work for it is queued.
///
/// A device is a cheap handle. Two are equal if they name the same hardware, whatever their streams.
///
/// ```
/// let device: warploom::Device = "cpu".parse()?;
/// assert!(device.is_cpu());
/// # Ok::<(), warploom::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    pub(crate) gpu: Option<&'static Gpu>,
    pub(crate) stream: Stream,
}

pub(crate) static CPU: Device = Device::cpu();

impl Device {
    /// The host's processor.
    pub const fn cpu() -> Self {
        Self { gpu: None, stream: Stream(0) }
    }

    /// The best real GPU that opens, or else the CPU. Through Vulkan, that is never a software driver or an integrated
    /// GPU, which shares the processor's memory and is not known to beat it.
    pub fn best() -> Result<Self> {
        Ok(Self::choose(&mut |_| {}))
    }

    /// Why [`best`](Self::best) cannot use GPUs that this machine has, such as a driver that is too old.
    pub fn obstacles() -> Vec<Error> {
        let mut obstacles = Vec::new();
        Self::choose(&mut |obstacle| obstacles.push(obstacle));
        obstacles
    }

    /// The first GPU that opens, in the order of preference. `note` learns what stood in the way of earlier ones.
    fn choose(note: &mut dyn FnMut(Error)) -> Self {
        for api in Api::ALL {
            for index in candidates(api, &api.list()) {
                match Self::numbered(api, index) {
                    Ok(device) => return device,
                    Err(why) => note(Error::new(why.kind(), format!("{api}:{index}: {why}"))),
                }
            }
            api.obstacles().into_iter().for_each(&mut *note);
        }
        Self::cpu()
    }

    /// Opens `auto`, `cpu`, `cuda[:N]`, `vulkan[:N]`, `hip[:N]` or `sim:TARGET`. A device that is asked for by
    /// name is never replaced by another.
    pub fn open(name: &str) -> Result<Self> {
        let unknown = || {
            error!(
                Invalid,
                "unknown device {name:?}; use auto, cpu, cuda[:N], vulkan[:N], hip[:N] or sim:TARGET"
            )
        };
        let lower = name.trim().to_ascii_lowercase();
        match lower.split_once(':').map_or((&*lower, None), |(kind, rest)| (kind, Some(rest))) {
            ("auto", None) => Self::best(),
            ("cpu", None) => Ok(Self::cpu()),
            ("sim", Some(target)) => {
                let target = target.parse::<Target>()?.to_string();
                Gpu::named(format!("sim:{target}"), || warploom_driver::simulate(&target)).map(Self::of)
            }
            (kind, index) => {
                let api = Api::ALL.into_iter().find(|api| api.to_string() == kind).ok_or_else(unknown)?;
                Self::numbered(api, index.map_or(Ok(0), str::parse).map_err(|_| unknown())?)
            }
        }
    }

    fn numbered(api: Api, index: usize) -> Result<Self> {
        Gpu::named(format!("{api}:{index}"), || api.open(index)).map(Self::of)
    }

    pub(crate) fn of(gpu: &'static Gpu) -> Self {
        Self { gpu: Some(gpu), stream: Stream::default() }
    }

    /// Every GPU that a driver offers, and then the CPU.
    pub fn list() -> Vec<DeviceInfo> {
        let gpus = Api::ALL.into_iter().flat_map(|api| {
            api.list()
                .into_iter()
                .enumerate()
                .map(move |(index, gpu)| DeviceInfo::of(format!("{api}:{index}"), gpu))
        });
        gpus.chain([CPU.info()]).collect()
    }

    /// What this device is.
    pub fn info(&self) -> DeviceInfo {
        match self.gpu {
            Some(gpu) => DeviceInfo::of(gpu.name.clone(), gpu.backend.description().clone()),
            None => DeviceInfo {
                name: self.to_string(),
                model: format!(
                    "{} threads, {}",
                    warploom_cpu::thread_count(),
                    warploom_cpu::instruction_set()
                ),
                target: None,
                memory_bytes: None,
                is_software: false,
                has_run_on_hardware: cfg!(target_arch = "x86_64"),
            },
        }
    }

    /// What a GPU's kernels are planned for, with the limits that its driver reports.
    pub fn target(&self) -> Option<Target> {
        self.gpu.map(|gpu| gpu.target.clone())
    }

    /// Whether this is the host's processor.
    pub fn is_cpu(&self) -> bool {
        self.gpu.is_none()
    }

    /// The same device, with its work queued on another library's `CUstream` or `hipStream_t`. Null is the
    /// default stream of the thread's current context, a green one included. Other kinds of device have one queue,
    /// and ignore this.
    ///
    /// Tensors made with the result are allocated, copied and released in that stream's order, and a product
    /// runs on it if any of its tensors belongs to it.
    ///
    /// # Safety
    ///
    /// The stream belongs to this device's primary context or to a green context of it, and outlives the result, its
    /// clones and its tensors.
    ///
    /// Where a product uses a tensor of another stream, the caller orders the two streams, and keeps the tensor
    /// until the product ends. CUDA's per-thread stream is another stream on each thread.
    #[must_use]
    pub unsafe fn with_stream(&self, stream: *mut c_void) -> Self {
        Self { gpu: self.gpu, stream: Stream(stream.expose_provenance()) }
    }

    /// Waits for the work queued so far, and reports its failure.
    pub fn synchronize(&self) -> Result<()> {
        self.gpu.map_or(Ok(()), |gpu| gpu.backend.synchronize(self.stream))
    }

    /// The bytes that Warploom's tensors and scratch memory take, on CUDA and in the simulator. Memory that queued
    /// work is still to release counts too.
    #[doc(hidden)]
    pub fn allocated_bytes(&self) -> Result<Option<u64>> {
        self.gpu.map_or(Ok(None), |gpu| gpu.backend.allocated_bytes())
    }

    /// Calls `work`, waits for what it queued on this device, and says how long the device took.
    pub fn time(&self, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
        match self.gpu {
            Some(gpu) => gpu.backend.time(self.stream, &mut work),
            None => {
                let start = Instant::now();
                work().map(|()| start.elapsed())
            }
        }
    }
}

/// The indices of those of an interface's `gpus` that `auto` may take, the best first.
fn candidates(api: Api, gpus: &[Description]) -> Vec<usize> {
    let is_worth_it = |gpu: &Description| !(gpu.is_software || gpu.is_integrated && api == Api::Vulkan);
    let mut indices: Vec<_> = (0..gpus.len()).filter(|&index| is_worth_it(&gpus[index])).collect();
    indices.sort_by_key(|&index| gpus[index].is_integrated);
    indices
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.gpu.map(std::ptr::from_ref) == other.gpu.map(std::ptr::from_ref)
    }
}

impl Eq for Device {}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::open(name)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.gpu.map_or("cpu", |gpu| &gpu.name))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What a device is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What [`Device::open`] takes.
    pub name: String,
    /// The maker's name for a GPU; the CPU's threads and vector instructions.
    pub model: String,
    /// The target for which a GPU's kernels are planned.
    pub target: Option<String>,
    /// The size of a GPU's memory. The simulator has no fixed size.
    pub memory_bytes: Option<u64>,
    /// Whether the host's processor stands in for a GPU.
    pub is_software: bool,
    /// Whether Warploom's tests have passed on real hardware of this kind, and not only in the simulator and a
    /// compiler.
    pub has_run_on_hardware: bool,
}

impl DeviceInfo {
    fn of(name: String, gpu: Description) -> Self {
        Self {
            name,
            model: gpu.model,
            target: Some(gpu.target),
            memory_bytes: Some(gpu.memory_bytes).filter(|&bytes| bytes > 0),
            is_software: gpu.is_software,
            has_run_on_hardware: gpu.has_run_on_hardware,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_takes_discrete_gpus_first_and_no_integrated_or_software_one_through_vulkan() {
        let gpu = |(is_software, is_integrated)| Description {
            model: String::new(),
            target: String::new(),
            memory_bytes: 1 << 30,
            is_software,
            is_integrated,
            has_run_on_hardware: false,
        };
        let gpus = [(true, false), (false, true), (false, false)].map(gpu);
        assert_eq!(candidates(Api::Vulkan, &gpus), [2]);
        assert!(candidates(Api::Vulkan, &gpus[..2]).is_empty());
        assert_eq!(candidates(Api::Cuda, &gpus), [2, 1]);
    }
}
