//! Copying between two views on one device, whatever their strides.

use warploom_core::ensure;
use warploom_kernel::{Builder, Program, Space, Target, Type};

use super::Region;
use crate::Result;
use crate::matmul::shared_device;
use crate::program_cache::ProgramCache;

/// The widest access of one thread, in bytes.
const VECTOR: u64 = 16;
/// The largest block that every Vulkan device allows.
const THREADS: u32 = 128;
const MOST_BLOCKS: u32 = 65_535;
/// A kernel counts its accesses in 32 bits.
const MOST_ACCESSES: u64 = 1 << 31;

/// One loop of a copy.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Axis {
    size: u64,
    /// The target's stride and the source's, in bytes.
    strides: [i64; 2],
}

/// A copy as nested loops, innermost first, around a move of `width` adjacent bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Loops {
    width: u64,
    axes: Vec<Axis>,
}

impl Loops {
    /// The fewest loops and the widest move for regions of one type and shape, in the order of the target's memory.
    fn new(target: &Region, source: &Region) -> Self {
        let bytes = target.layout.element_bytes() as i64;
        let axis = |((size, to), (_, from))| Axis {
            size: size as u64,
            strides: [to, from].map(|it| it as i64 * bytes),
        };
        let axes = target.layout.axes().zip(source.layout.axes()).filter(|((size, _), _)| *size > 1);
        let mut axes: Vec<_> = axes.map(axis).collect();
        axes.sort_by_key(|axis| axis.strides[0].unsigned_abs());
        axes.insert(0, Axis { size: bytes as u64, strides: [1; 2] });
        axes.dedup_by(|outer, inner| {
            let continues =
                inner.strides.map(|it| it.checked_mul(inner.size as i64)) == outer.strides.map(Some);
            inner.size *= if continues { outer.size } else { 1 };
            continues
        });
        Self { width: axes.remove(0).size, axes }
    }

    /// This copy in the widest moves that a GPU's thread can make, each aligned to its width.
    fn in_vectors(mut self, addresses: [u64; 2]) -> Self {
        let strides = self.axes.iter().flat_map(|axis| axis.strides.map(i64::unsigned_abs));
        let width =
            1 << strides.chain(addresses).fold(VECTOR | self.width, |all, it| all | it).trailing_zeros();
        if self.width > width {
            self.axes.insert(0, Axis { size: self.width / width, strides: [width as i64; 2] });
        }
        Self { width, ..self }
    }

    fn moves(&self) -> u64 {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// A kernel that binds the target and then the source. Its code depends only on the width and the number of loops.
    fn program(&self, target: &Target) -> Result<Program> {
        let (k, moves, width) =
            (Builder::new("copy", target, THREADS), self.moves() as u32, self.width as u32);
        let (starts, end) = ([k.tensor(0), k.tensor(1)], k.argument(moves));
        let axis = |axis: &Axis| (k.argument(axis.size as u32), axis.strides.map(|it| k.wide_argument(it)));
        let axes: Vec<_> = self.axes.iter().map(axis).collect();
        k.for_step(k.block() * THREADS + k.thread(), end, k.blocks() * THREADS, |mut rest| {
            let [mut to, mut from] = starts;
            for &(size, [to_stride, from_stride]) in &axes {
                let index = (rest % size).to(Type::I64);
                (to, from, rest) = (to + index * to_stride, from + index * from_stride, rest / size);
            }
            k.store_words(Space::Global, to, width, &k.load_words(Space::Global, from, width, true), true);
        });
        Ok(Program { launches: vec![k.finish(moves.div_ceil(THREADS).min(MOST_BLOCKS))?], scratch_bytes: 0 })
    }
}

/// Copies `source` to `target`, or on a GPU queues that. The two have one type and one shape.
///
/// # Safety
///
/// `target` is writable.
pub(super) unsafe fn copy(target: &Region, source: &Region) -> Result<()> {
    static PROGRAMS: ProgramCache<Loops> = ProgramCache::new();

    let device = shared_device([("the target", target), ("the source", source)])?;
    ensure!(
        !target.overlaps(source),
        Invalid,
        "the source and the target overlap; copy through a new tensor"
    );
    if target.layout.count() == 0 {
        return Ok(());
    }
    let (loops, addresses) = (Loops::new(target, source), [target.address, source.address]);
    let Some(gpu) = device.gpu else {
        // SAFETY: the loops reach just the elements of the two regions, which share no byte.
        unsafe { copy_on_host(loops.width as usize, &loops.axes, addresses) };
        return Ok(());
    };
    let loops = loops.in_vectors(addresses);
    if loops.moves() > MOST_ACCESSES {
        let (axis, &size) =
            target.layout.shape().iter().enumerate().max_by_key(|(_, size)| **size).expect("it has axes");
        return [0..size / 2, size / 2..size].into_iter().try_for_each(|half| {
            // SAFETY: each half of the target is writable.
            unsafe { copy(&target.narrowed(axis, half.clone())?, &source.narrowed(axis, half)?) }
        });
    }
    let program = PROGRAMS.get(gpu, loops, Loops::program)?;
    // SAFETY: the program reaches just the elements of the two regions, in moves that their addresses are aligned for.
    unsafe { program.launch(&addresses, &[], None, device.stream) }
}

/// Works on pointers and not on slices, since the two regions' spans may interleave.
///
/// # Safety
///
/// From `addresses`, the loops reach only writable bytes of the target, and other, readable bytes of the source.
unsafe fn copy_on_host(width: usize, axes: &[Axis], addresses: [u64; 2]) {
    let Some((outer, inner)) = axes.split_last() else {
        let [to, from] =
            addresses.map(|address| std::ptr::with_exposed_provenance_mut::<u8>(address as usize));
        // SAFETY: passed on to the caller.
        return unsafe { to.copy_from_nonoverlapping(from, width) };
    };
    for index in 0..outer.size as i64 {
        let moved = [0, 1].map(|side| addresses[side].wrapping_add_signed(index * outer.strides[side]));
        // SAFETY: passed on to the caller.
        unsafe { copy_on_host(width, inner, moved) };
    }
}
