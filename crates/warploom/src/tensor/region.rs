//! A layout at an address on a device: what owned, borrowed and mutable tensors have in common.

use std::fmt;
use std::ops::Range;

use warploom_core::{HostMatrix, HostMatrixMut, ensure, error, memory};

use super::layout::Layout;
use crate::{Device, Result};

/// Elements that stay readable for `'a`, unless this is a placeholder.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    /// `None` for a placeholder.
    pub(crate) device: Option<&'a Device>,
    /// The address of the first element. A host address has had its provenance exposed.
    pub(crate) address: u64,
    pub(crate) layout: Layout,
}

/// A download costs about as much as moving this many more bytes.
const DOWNLOAD_OVERHEAD: usize = 1 << 16;

impl<'a> Region<'a> {
    pub(crate) fn device(&self) -> Result<&'a Device> {
        self.device.ok_or_else(|| error!(Invalid, "a placeholder has no data; it serves only for planning"))
    }

    /// Other elements of the same memory, the first of them `offset` elements on.
    pub(crate) fn moved(self, layout: Layout, offset: isize) -> Self {
        Self { address: self.at(offset * layout.element_bytes() as isize), layout, ..self }
    }

    /// The elements in a `range` of one `axis`.
    pub(super) fn narrowed(self, axis: usize, range: Range<usize>) -> Result<Self> {
        let (layout, offset) = self.layout.narrowed(axis, range)?;
        Ok(self.moved(layout, offset))
    }

    fn at(&self, bytes: isize) -> u64 {
        self.address.wrapping_add_signed(bytes as i64)
    }

    /// The addresses from the lowest element to the end of the highest.
    pub(crate) fn span(&self) -> Range<u64> {
        let span = self.layout.span();
        self.at(span.start)..self.at(span.end)
    }

    /// Whether two regions may share a byte. Blocks of columns of one matrix are told apart, though their
    /// spans interleave.
    pub(crate) fn overlaps(&self, other: &Region) -> bool {
        let apart_in_each_row = |(size, stride): (usize, isize), bytes: usize| {
            let pitch = if size > 1 { (stride.unsigned_abs() * bytes) as u64 } else { 0 };
            pitch > 0 && {
                let [(first, width), (other_first, other_width)] =
                    [self, other].map(|region| region.modulo(pitch));
                let gap = (other_first + pitch - first) % pitch;
                width <= gap && gap + other_width <= pitch
            }
        };
        let apart = |region: &Region| {
            region.layout.axes().any(|axis| apart_in_each_row(axis, region.layout.element_bytes()))
        };
        self.spans_meet(other) && !apart(self) && !apart(other)
    }

    pub(crate) fn spans_meet(&self, other: &Region) -> bool {
        let (ours, theirs) = (self.span(), other.span());
        ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }

    /// The start and the width of a window that holds every byte's address modulo `pitch`.
    fn modulo(&self, pitch: u64) -> (u64, u64) {
        let bytes = self.layout.element_bytes() as u64;
        let reach = |(size, stride): (usize, isize)| {
            let reach = (size - 1) as u64 * stride.unsigned_abs() as u64 * bytes;
            if size > 1 && (stride.unsigned_abs() as u64 * bytes).is_multiple_of(pitch) { 0 } else { reach }
        };
        (self.span().start % pitch, bytes + self.layout.axes().map(reach).sum::<u64>())
    }

    pub(super) fn expect_host_and_contiguous(&self) -> Result<()> {
        let device = self.device()?;
        ensure!(
            device.is_cpu(),
            Invalid,
            "the tensor is on {device}, so it cannot be borrowed; copy it to the CPU"
        );
        self.layout.expect_contiguous()
    }

    fn host_span(&self) -> (*mut [u8], usize) {
        assert!(self.device.is_some_and(Device::is_cpu), "only host memory can be borrowed");
        let span = self.layout.span();
        let start = match span.len() {
            0 => std::ptr::dangling_mut::<u64>().cast(),
            _ => std::ptr::with_exposed_provenance_mut(self.at(span.start) as usize),
        };
        (std::ptr::slice_from_raw_parts_mut(start, span.len()), span.start.unsigned_abs())
    }

    /// The span of a region on the CPU.
    pub(crate) fn host(&self) -> HostMatrix<'a> {
        let (bytes, origin) = self.host_span();
        // SAFETY: the span is host memory that stays readable for `'a`.
        HostMatrix { bytes: unsafe { &*bytes }, origin }
    }

    /// The span of a region on the CPU, to write to.
    ///
    /// # Safety
    ///
    /// The region is writable, and nothing else reaches its span while the result lives.
    pub(crate) unsafe fn host_mut(&self) -> HostMatrixMut<'a> {
        let (bytes, origin) = self.host_span();
        // SAFETY: the caller has the span to itself.
        HostMatrixMut { bytes: unsafe { &mut *bytes }, origin }
    }

    /// Copies the elements out in row-major order.
    pub(super) fn read(&self, target: &mut [u8]) -> Result<()> {
        let (device, layout) = (self.device()?, &self.layout);
        let Some(gpu) = device.gpu else {
            gather(layout, self.host(), target);
            return Ok(());
        };
        // SAFETY: only parts of the span are asked for, and the span lies within one live allocation.
        let download =
            |first, bytes: &mut [u8]| unsafe { gpu.backend.download(self.at(first), bytes, device.stream) };
        let (span, runs) = (layout.span(), layout.runs().size_hint().0);
        if runs > 1 && span.len() / runs < DOWNLOAD_OVERHEAD {
            let mut bytes = zeroed(span.len())?;
            download(span.start, &mut bytes)?;
            gather(layout, HostMatrix { bytes: &bytes, origin: span.start.unsigned_abs() }, target);
            return Ok(());
        }
        layout
            .runs()
            .enumerate()
            .try_for_each(|(index, run)| download(run.start, &mut target[index * run.len()..][..run.len()]))
    }

    /// Copies the elements in from row-major order.
    ///
    /// # Safety
    ///
    /// As for [`host_mut`](Self::host_mut), during the call.
    pub(super) unsafe fn write(&self, source: &[u8]) -> Result<()> {
        let device = self.device()?;
        self.layout.expect_bytes(source.len())?;
        let mut pieces = self
            .layout
            .runs()
            .enumerate()
            .map(|(index, run)| (run.start, &source[index * run.len()..][..run.len()]));
        match device.gpu {
            // SAFETY: each run lies within the span, which the caller may write.
            Some(gpu) => pieces.try_for_each(|(first, bytes)| unsafe {
                gpu.backend.upload(self.at(first), bytes, device.stream)
            }),
            None => {
                // SAFETY: passed on to the caller.
                let HostMatrixMut { bytes: target, origin } = unsafe { self.host_mut() };
                pieces.for_each(|(first, bytes)| {
                    target[origin.wrapping_add_signed(first)..][..bytes.len()].copy_from_slice(bytes)
                });
                Ok(())
            }
        }
    }

    pub(super) fn debug(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct(name);
        if let Some(device) = self.device {
            fields.field("device", device);
        }
        let layout = &self.layout;
        fields
            .field("dtype", &layout.dtype)
            .field("shape", &layout.shape())
            .field("strides", &layout.strides())
            .finish()
    }
}

fn gather(layout: &Layout, source: HostMatrix, target: &mut [u8]) {
    for (index, run) in layout.runs().enumerate() {
        let bytes = &source.bytes[source.origin.wrapping_add_signed(run.start)..][..run.len()];
        target[index * run.len()..][..run.len()].copy_from_slice(bytes);
    }
}

/// Zeros in host memory, or an error where `vec!` would abort.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(count).map_err(|()| memory::exhausted::<T>(count))
}
