//! Decoding in the multiplying warps. The weight is the kernel's A, since an atom takes that from registers.
//!
//! A stage holds the codes as they are stored, and has the scales and zero points that go with them.
//! A line's words are already in the order of an atom's lanes, so one matrix load gives each lane its own codes.

use std::ops::Range;

use warploom_core::{DType, Result, ensure};
use warploom_kernel::{
    Barrier, Builder, Capability, Digit, Eviction, Layout, Role, SharedLayout, Space, Target, TensorMap,
    Type, Value,
};

use super::numbers::{Pairs, doubled};
use super::{BOX_ALIGNMENT, Coding, RUN};
use crate::Plan;
use crate::design::Design;
use crate::job::Job;
use crate::kernel::Context;
use crate::product::{Geometry, Piece, Pieces, Product, Seat, Sums};
use crate::resources::Shared;
use crate::scheduler::{Divisor, Work};
use crate::tile::{BoxView, Cells, Element, Format, check_mappable};

/// The rows of one warp's share of an atom's A.
const ROWS: u32 = 16;

/// Four lanes share each of 8 rows, with so many elements each in a run; then come 8 more rows, and more runs.
fn quads(run: u32, runs: u32) -> Layout {
    Layout::new(
        [Digit::columns(4, run), Digit::rows(8, 1)],
        [Digit::columns(run, 1), Digit::rows(2, 8), Digit::columns(runs, 4 * run)],
    )
}

pub(super) fn check_factors(
    job: &Job,
    plan: &Plan,
    target: &Target,
    wanted: DType,
    side: usize,
) -> Result<()> {
    let way_out = "Use loader=sync.";
    ensure!(
        side == 0 && wanted.bytes() == 2 && target.has(Capability::PairArithmetic),
        Unsupported,
        "with loader=tma the weight is decoded as the A of a 16-bit atom, which takes swap=yes. {way_out}"
    );
    ensure!(!plan.transpose, Unsupported, "loader=tma takes no transpose. {way_out}");
    for grid in job.coding(side).into_iter().flat_map(Coding::grids) {
        ensure!(grid.axis() == 0, Unsupported, "TMA needs the scales of a group side by side. {way_out}");
        check_mappable("a group's scales", grid, target, way_out)?;
    }
    Ok(())
}

/// How a stage's scales and zero points lie: for each of them, a box for each run of rows, with a line for each group.
#[derive(Clone, Debug)]
pub(crate) struct GridTiles {
    formats: Vec<Format>,
    run: u32,
    boxes: u32,
}

impl GridTiles {
    pub(super) fn new(coding: &Coding, plan: &Plan, geometry: &mut Geometry) -> Result<Self> {
        let ([rows, _, depth], fragment) = (plan.tile, quads(2, 2));
        let layout = geometry.atom.as_ref().and_then(|atom| atom.layout(Role::A));
        ensure!(
            layout.is_some_and(|it| it.threads.starts_with(&fragment.threads) && it.slots == fragment.slots),
            Unsupported,
            "codes are not stored in the order of this atom's lanes. Use loader=sync."
        );
        let nests = |length: u32| length.is_multiple_of(coding.group) || coding.group.is_multiple_of(length);
        ensure!(
            plan.kstep.is_multiple_of(RUN) && nests(plan.kstep) && nests(depth),
            Unsupported,
            "an inner step decodes runs of {RUN} codes, and neither it nor the tile may end inside a later group; \
             kstep={} and a K of {depth} do not fit",
            plan.kstep
        );
        let run = if coding.grids.len() > 1 { geometry.span[0] / 2 } else { rows };
        ensure!(
            run <= TensorMap::MAX_BOX && run.is_multiple_of(ROWS),
            Unsupported,
            "TMA takes the scales of 16 to 256 rows at once, not {run}. Use another tile."
        );
        if geometry.is_asynchronous() {
            // One batch is decoded while the one before is multiplied.
            geometry.piece_registers = (geometry.pieces[0] * geometry.depth).min(2) * plan.kstep / 4;
        }
        geometry.piece_registers += plan.kstep / (4 * coding.per_byte()) / 2;
        let format = |dtype: DType| {
            let layout = SharedLayout::padded(depth.div_ceil(coding.group), run * dtype.bytes(), 0);
            Format { dtype, axis: 0, layout }
        };
        Ok(Self {
            formats: coding.grids[0].iter().map(|grid| format(grid.dtype)).collect(),
            run,
            boxes: rows / run,
        })
    }

    fn pitch(format: &Format) -> u32 {
        format.layout.bytes().next_multiple_of(BOX_ALIGNMENT)
    }

    /// The bytes before the first box of a grid.
    fn offset(&self, grid: usize) -> u32 {
        self.formats[..grid].iter().map(|format| self.boxes * Self::pitch(format)).sum()
    }

    /// The room that they take, and the bytes that are copied to it.
    pub(crate) fn bytes(&self) -> u32 {
        self.offset(self.formats.len())
    }

    pub(crate) fn copied_bytes(&self) -> u32 {
        self.formats.iter().map(|format| self.boxes * format.layout.bytes()).sum()
    }
}

/// Has the copy engine bring the scales and zero points with the codes.
pub(crate) struct GridLoader<'k> {
    tiles: &'k GridTiles,
    per_byte: u32,
    /// For each weight, each grid.
    views: Vec<Vec<BoxView<'k>>>,
    group: Divisor<'k>,
    shared: Shared<'k>,
}

impl<'k> GridLoader<'k> {
    /// That of a side, if it holds codes.
    pub(crate) fn new(context: &Context<'k>, side: usize) -> Option<Self> {
        let Context { k, design, shared, .. } = *context;
        let (coding, tiles) = design.job.coding(side).zip(design.grid_tiles.as_ref())?;
        let view = |(grid, format): (_, &Format)| {
            BoxView::new(k, grid, &design.job.batch, format, format.layout.rows, Eviction::Normal)
        };
        Some(Self {
            tiles,
            per_byte: coding.per_byte(),
            views: coding
                .grids
                .iter()
                .map(|grids| grids.iter().zip(&tiles.formats).map(view).collect())
                .collect(),
            group: Divisor::new(k, coding.group),
            shared,
        })
    }

    /// A hint to fetch the tensor maps.
    pub(crate) fn prepare(&self) {
        self.views.iter().flatten().for_each(|view| view.map.prefetch());
    }

    /// The byte of a line at which the code for so much K lies.
    pub(crate) fn byte(&self, depth: Value<'k>) -> Value<'k> {
        depth / self.per_byte
    }

    /// Starts to load those of the tile at so much K to a stage, counting their bytes off the barrier.
    pub(crate) fn load(&self, work: &Work<'k>, depth: Value<'k>, stage: Value<'k>, barrier: Barrier<'k>) {
        let (tiles, weights, group) = (self.tiles, self.views.len() as u32, self.group.divide(depth).0);
        for index in 0..tiles.boxes {
            let at = [work.corner[0] + index / weights * tiles.run, group];
            for (grid, view) in self.views[(index % weights) as usize].iter().enumerate() {
                let offset = tiles.offset(grid) + index * GridTiles::pitch(&tiles.formats[grid]);
                view.map.load(
                    &view.coordinates(&work.batch, at),
                    self.shared.scales(stage) + offset,
                    barrier,
                    None,
                );
            }
        }
    }
}

/// A product whose pieces of A are decoded as they are read.
pub(super) struct Decoded<'k> {
    k: &'k Builder,
    design: &'k Design,
    coding: &'k Coding,
    tiles: &'k GridTiles,
    pairs: Pairs,
    /// This warp's first row and K in the tile.
    corner: [Value<'k>; 2],
    shared: Shared<'k>,
    plain: Box<dyn Product<'k> + 'k>,
}

impl<'k> Decoded<'k> {
    pub(super) fn new(
        context: &Context<'k>,
        coding: &'k Coding,
        tiles: &'k GridTiles,
        seat: Seat<'k>,
        plain: Box<dyn Product<'k> + 'k>,
    ) -> Self {
        let Context { k, design, shared, .. } = *context;
        let corner = [seat.corner[0], seat.in_stage(&design.plan, 0)[1]];
        let pairs = Pairs::new(coding, design.wants.dtype);
        Self { k, design, coding, tiles, pairs, corner, shared, plain }
    }

    /// The scale, in both halves of a word, and the zero point at some coordinates of a stage.
    fn scale_and_zero(&self, stage: Value<'k>, [row, depth]: [Value<'k>; 2]) -> (Value<'k>, Value<'k>) {
        let (k, tiles) = (self.k, self.tiles);
        let (index, row) =
            if tiles.boxes == 1 { (None, row) } else { (Some(row / tiles.run), row % tiles.run) };
        let read = |grid: usize| {
            let format = tiles.formats.get(grid)?;
            let first = self.shared.scales(stage) + tiles.offset(grid);
            let start = index.map_or(first, |index| first + index * GridTiles::pitch(format));
            let address = start + format.offset([row, depth / self.coding.group], [0, 0]);
            Some(k.load_words(Space::Shared, address, format.dtype.bytes(), true)[0])
        };
        let default_zero = k.constant(Type::U32, u32::from(self.coding.code.default_zero()));
        let scale = read(0).expect("the first grid is the scales");
        (doubled(scale, tiles.formats[0].dtype, self.design.wants.dtype), read(1).unwrap_or(default_zero))
    }
}

impl<'k> Product<'k> for Decoded<'k> {
    fn clear(&self) {
        self.plain.clear();
    }

    fn load(&self, side: usize, piece: u32, stage: Value<'k>, inner: u32) -> Piece<'k> {
        if side == 1 {
            return self.plain.load(side, piece, stage, inner);
        }
        let (Design { plan, geometry, formats, .. }, lane) = (self.design, self.k.lane());
        let (per_byte, group) = (self.coding.per_byte(), self.coding.group.min(plan.kstep));
        let [row, depth] =
            [self.corner[0] + piece * geometry.piece_rows[0], self.corner[1] + inner * plan.kstep];
        let cells = Cells::new(&quads(4, plan.kstep / per_byte / 16), lane, [row, depth / per_byte]);
        let words = Element::join(DType::U8, &formats[0].read(self.shared.tiles[0] + stage, &cells));

        let (pairs_a_word, mut weights) = (2 * per_byte, Vec::new());
        for start in (0..plan.kstep).step_by(group as usize) {
            let rows = [0, 8].map(|down| self.scale_and_zero(stage, [row + lane / 4 + down, depth + start]));
            // Four lanes with a pair each make 8 steps of K.
            for pair in start / 8..(start + group) / 8 {
                let words = &words[(pair / pairs_a_word * 2) as usize..];
                let decode =
                    |(&word, &(scale, zero))| self.pairs.weights(word, pair % pairs_a_word, scale, zero);
                weights.extend(words.iter().zip(&rows).map(decode));
            }
        }
        Piece::Values(weights)
    }

    fn multiply(&self, a: Pieces<'_, 'k>, b: Pieces<'_, 'k>, keep: Value<'k>) {
        self.plain.multiply(a, b, keep);
    }

    fn sums(&self, band: u32, grains: Range<u32>) -> Sums<'k> {
        match (self.plain.sums(band, grains), self.pairs.correction()) {
            (Sums::Values(sums), Some(factor)) => {
                Sums::Values(sums.into_iter().map(|sum| sum * factor).collect())
            }
            (sums, _) => sums,
        }
    }
}
