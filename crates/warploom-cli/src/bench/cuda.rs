//! A CUDA stream of the benchmark's own, with graphs and events. It reaches Warploom as a framework's would.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaEvent, CudaGraph, CudaStream, DriverError};
use warploom::{Device, Error, Result};
use warploom_core::{ensure, error};

/// The first release that has all that `cudarc` calls on our behalf.
const OLDEST_DRIVER: i32 = 12080;

fn failed(error: DriverError) -> Error {
    error!(Device, "CUDA failed: {error}")
}

/// The index of a CUDA device.
pub(super) fn index(name: &str) -> Option<usize> {
    name.strip_prefix("cuda:")?.parse().ok()
}

pub(super) struct Stream {
    /// Queues its work on this stream.
    pub device: Device,
    pub index: usize,
    stream: Arc<CudaStream>,
}

impl Stream {
    pub(super) fn new(index: usize) -> Result<Self> {
        // This goes first: it reports a missing driver, where `cudarc` would panic.
        let (device, mut version) = (Device::open(&format!("cuda:{index}"))?, 0);
        // SAFETY: it writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(failed)?;
        ensure!(version >= OLDEST_DRIVER, Unsupported, "the benchmark needs NVIDIA's driver 570 or later");
        let stream = CudaContext::new(index).and_then(|context| context.new_stream()).map_err(failed)?;
        std::mem::forget(stream.clone());
        // SAFETY: the stream is the primary context's and is never destroyed, and all tensors of the run are on it.
        Ok(Self { device: unsafe { device.with_stream(stream.cu_stream().cast()) }, index, stream })
    }

    pub(super) fn handle(&self) -> sys::CUstream {
        self.stream.cu_stream()
    }

    pub(super) fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).map_err(failed)?;
        let queued = work();
        let captured = self.stream.end_capture(CUgraphInstantiate_flags(0));
        queued?;
        let graph = captured.map_err(failed)?.ok_or_else(|| error!(Internal, "the capture made no graph"))?;
        Ok(Graph { graph, stream: self.stream.clone() })
    }
}

pub(super) struct Graph {
    graph: CudaGraph,
    stream: Arc<CudaStream>,
}

impl Graph {
    pub(super) fn replay(&self, times: usize) -> Result<()> {
        (0..times).try_for_each(|_| self.graph.launch()).map_err(failed)
    }

    /// Queues replays between two events, and does not wait.
    pub(super) fn time(&self, times: usize) -> Result<Interval> {
        let event = || self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).map_err(failed);
        let start = event()?;
        self.replay(times)?;
        Ok(Interval { start, end: event()? })
    }
}

pub(super) struct Interval {
    start: CudaEvent,
    end: CudaEvent,
}

impl Interval {
    /// Waits for its end.
    pub(super) fn seconds(&self) -> Result<f64> {
        Ok(f64::from(self.start.elapsed_ms(&self.end).map_err(failed)?) / 1e3)
    }
}
