//! The order of tiles in a product without groups.
//!
//! Each matrix is walked in bands of rows, down a band's column and then along the band, so that the tiles in flight
//! form a square and share their operands in L2. Every other band runs backwards, to start where the last ended.
//! Where L2 holds what the bands share, they are only as high as a GPC's [patch](super::patches).

use warploom_kernel::{Builder, Value};

use super::{BatchIndex, Divisor, ScheduleSpec};
use crate::problem::{Gemm, Kept};

pub(super) struct Raster<'k> {
    batch: BatchIndex<'k>,
    columns: Value<'k>,
    per_band: Divisor<'k>,
    height: Divisor<'k>,
    /// The index and the height of the band that is left over.
    last_band: (Value<'k>, Divisor<'k>),
}

impl<'k> Raster<'k> {
    pub(super) fn new(k: &'k Builder, spec: &ScheduleSpec, gemm: &Gemm) -> Self {
        let ([rows, columns], [tall, wide], axis) = (spec.tiles, spec.item_extent, gemm.output.axis());
        // Writing is fastest along the output's stored rows, if the operand that every band then reads stays in L2.
        let reread = gemm.size[axis].saturating_mul(gemm.size[2] * u64::from(gemm.compute.bytes()));
        let follows_output = gemm.is_shallow() && reread <= u64::from(k.target().hardware.l2_bytes / 4);
        let square = (spec.resident * wide / tall).isqrt().clamp(1, rows);
        let items = |band_rows: u64| (band_rows / u64::from(tall)).clamp(1, rows.into()) as u32;
        let cluster = spec.cluster.split * spec.cluster.multicast[0] * spec.cluster.multicast[1];
        let patched =
            spec.patches.and_then(|patches| patches.band_height(spec.tiles.map(u64::from), cluster));
        let height = match gemm.kept(k.target()) {
            _ if follows_output => [rows, 1][axis],
            _ if let Some(height) = patched => height as u32,
            // Each band reads all of B again, so none should be a mere remainder.
            Some(Kept { side: 0, band_rows }) => {
                let height = items(band_rows).max(square);
                rows.div_ceil((rows + height / 2) / height)
            }
            Some(Kept { band_rows, .. }) => items(band_rows),
            None => square,
        };
        Self {
            batch: BatchIndex::new(k, &gemm.batch, rows * columns),
            columns: k.argument(columns).named("item_columns"),
            per_band: Divisor::new(k, "band_items", height * columns),
            height: Divisor::new(k, "band_height", height),
            last_band: (
                k.argument(rows / height).named("last_band"),
                Divisor::new(k, "last_band_height", (rows % height).max(1)),
            ),
        }
    }

    /// The batch indices of `item`, and its row and column among that matrix's items.
    pub(super) fn place(&self, item: Value<'k>) -> (Vec<Value<'k>>, [Value<'k>; 2]) {
        let (batch, within) = self.batch.split(item);
        let (band, in_band) = self.per_band.divide(within);
        let (column, row) = self.height.or_if(band.eq(self.last_band.0), self.last_band.1).divide(in_band);
        (batch, [band * self.height.value + row, (band % 2).eq(0).select(column, self.columns - 1 - column)])
    }
}
