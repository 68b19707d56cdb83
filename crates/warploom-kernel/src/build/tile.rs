//! Swizzled tiles of shared memory, which TMA fills and `wgmma` reads.

use warploom_core::DType;

use super::lanes::{Registers, Storage};
use super::{Barrier, Builder, Descriptor, Matrix, MmaOperand, Operand, TensorMapHandle, Value};
use crate::{Buffer, Major, Role, SharedLayout, Swizzle, TensorMap, Type};

/// A matrix in shared memory whose rows are swizzled as TMA and `wgmma` expect.
#[derive(Clone, Copy)]
pub struct Tile<'k> {
    start: Value<'k>,
    dtype: DType,
    layout: SharedLayout,
}

/// A row-major matrix in global memory, between which and [`Tile`]s of one shape TMA copies.
#[derive(Clone, Copy)]
pub struct TileMap<'k> {
    map: TensorMapHandle<'k>,
    like: Tile<'k>,
}

impl Builder {
    /// The first of `count` tiles of `[rows, columns]`. The rows are a multiple of 8 up to 256, and each has 32, 64 or
    /// 128 bytes.
    #[track_caller]
    pub fn tiles(&self, name: &str, dtype: DType, [rows, columns]: [u32; 2], count: u32) -> Tile<'_> {
        let row_bytes = columns.saturating_mul(dtype.bytes());
        let fits = matches!(row_bytes, 32 | 64 | 128) && (8..=256).contains(&rows) && rows.is_multiple_of(8);
        let mistake = format_args!(
            "a tile has 8 to 256 rows, in eights, of 32, 64 or 128 bytes, not {rows} of {row_bytes}"
        );
        let (rows, row_bytes) = if self.require(fits, mistake) { (rows, row_bytes) } else { (8, 32) };
        let layout = SharedLayout::swizzled(rows, row_bytes, Swizzle::dividing(row_bytes));
        Tile {
            start: self.shared(name, layout.bytes().saturating_mul(count), layout.alignment()),
            dtype,
            layout,
        }
    }

    /// Describes the launch's tensor of index `tensor` to TMA, as `[rows, columns]` whose rows lie `stride` bytes
    /// apart, for copies of tiles `like` this one. The tensor's address and the stride are multiples of 16 bytes.
    ///
    /// It needs [`Capability::Tma`](crate::Capability::Tma).
    #[track_caller]
    pub fn tile_map<'k>(
        &'k self,
        tensor: usize,
        [rows, columns]: [u32; 2],
        stride: u32,
        like: Tile<'k>,
    ) -> TileMap<'k> {
        let (layout, element_bytes) = (like.layout, like.dtype.bytes());
        let map = TensorMap {
            base: Buffer::Bound(tensor).into(),
            element_bytes,
            sizes: vec![columns.into(), rows.into()],
            strides: vec![stride.into()],
            box_sizes: vec![layout.width / element_bytes, layout.rows],
            swizzle: layout.swizzle,
        };
        TileMap { map: self.tensor_map(map), like }
    }

    /// An accumulator of 64 x `n` for `wgmma` on A and B of `dtype`, which a warpgroup of 128 threads holds together.
    /// `n` is a multiple of 8 up to 256, or for integers past 32, of 16.
    ///
    /// It needs [`Capability::AsyncMultiplies`](crate::Capability::AsyncMultiplies).
    #[track_caller]
    pub fn warpgroup_accumulator(&self, dtype: DType, n: u32) -> Matrix<'_> {
        let atom =
            self.target.atoms.iter().find(|it| it.reads_shared && (it.input, it.shape[1]) == (dtype, n));
        if atom.is_none() {
            self.lack(format_args!("{} has no wgmma of {dtype} with {n} columns", self.target.name));
        }
        let role = Role::Accumulator;
        let registers =
            atom.map(|atom| Registers { atom, role, storage: Storage::Fragment(self.fragment(atom, role)) });
        Matrix { builder: self, registers }
    }
}

impl<'k> Tile<'k> {
    /// The tile's size, which is what an mbarrier must expect for a load of it.
    pub fn bytes(self) -> u32 {
        self.layout.bytes()
    }

    /// The tile that lies `index` tiles further on.
    #[must_use]
    #[track_caller]
    pub fn nth(self, index: impl Operand<'k>) -> Self {
        Self { start: self.start + self.start.builder.typed(Type::U32, index) * self.bytes(), ..self }
    }

    /// The shared address of the element at `row` and `column`. Each aligned 16 bytes of a row stay together.
    #[track_caller]
    pub fn address(self, row: impl Operand<'k>, column: impl Operand<'k>) -> Value<'k> {
        let k = self.start.builder;
        self.start
            + self.layout.offset(k.typed(Type::U32, row), k.typed(Type::U32, column) * self.dtype.bytes())
    }
}

impl<'k> TileMap<'k> {
    /// Starts to fill `tile` from `row` and `column` on, with zeros outside the matrix, and completes its bytes on
    /// `barrier`. Each thread that calls this makes a copy.
    #[track_caller]
    pub fn load(self, tile: Tile<'k>, row: impl Operand<'k>, column: impl Operand<'k>, barrier: Barrier<'k>) {
        self.map.load(&self.coordinates(tile, row, column), tile.start, barrier, None);
    }

    /// Starts to write `tile` at `row` and `column`, as far as the matrix reaches, in whole pieces of 16 bytes. Each
    /// thread that calls this makes a copy, which it then [commits](Builder::commit_stores) and waits for.
    #[track_caller]
    pub fn store(self, tile: Tile<'k>, row: impl Operand<'k>, column: impl Operand<'k>) {
        self.map.store(&self.coordinates(tile, row, column), tile.start);
    }

    #[track_caller]
    fn coordinates(self, tile: Tile<'k>, row: impl Operand<'k>, column: impl Operand<'k>) -> [Value<'k>; 2] {
        let (k, like) = (self.like.start.builder, self.like);
        k.require(
            (tile.dtype, tile.layout) == (like.dtype, like.layout),
            "the map is for tiles of another shape",
        );
        [k.typed(Type::U32, column), k.typed(Type::U32, row)]
    }
}

impl<'k> Matrix<'k> {
    /// Starts to add `a * bᵀ` to a [warpgroup's accumulator](Builder::warpgroup_accumulator), by `wgmma`. `a` has 64
    /// rows, `b` has one for each of the accumulator's columns, and their rows are equally long.
    ///
    /// [`Builder::fence_multiplies`] comes before it, and [`Builder::commit_multiplies`] and
    /// [`Builder::wait_multiplies`] come before the accumulator is read or the tiles are written.
    #[track_caller]
    pub fn accumulate_tiles(self, a: Tile<'k>, b: Tile<'k>) {
        let (k, Some(registers @ Registers { atom, .. })) = (self.builder, self.registers) else { return };
        let ([m, n, depth], dtype) = (atom.shape, atom.input);
        let described = [a, b].map(|tile| (tile.dtype, tile.layout.rows, tile.layout.width));
        let fits = k.require(atom.reads_shared, "only a warpgroup's accumulator takes tiles")
            && k.require(
                described == [m, n].map(|rows| (dtype, rows, a.layout.width)),
                format_args!("expected tiles of {dtype} with {m} and {n} equally long rows"),
            );
        let Some(accumulator) = registers.accumulator(k).filter(|_| fits) else { return };
        let [of_a, of_b] = [a, b].map(|tile| Descriptor::new(tile.start, &tile.layout, Major::Inner));
        for byte in (0..a.layout.width).step_by((depth * dtype.bytes()) as usize) {
            let [a, b] = [of_a, of_b].map(|descriptor| MmaOperand::Shared(descriptor.advanced(byte / 16)));
            accumulator.accumulate(a, b);
        }
    }
}
