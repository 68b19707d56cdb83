//! What one side's tile costs on its way in, which depends most on how its lines lie in the cache's.

use warploom_kernel::Target;

use crate::design::Design;
use crate::job::Job;
use crate::loader::{most_sharers, passes_once};
use crate::plan::Loading;
use crate::tile::gcd;

/// The copy engine's time for a box, for each of its lines, and for a line's bytes if they are 128.
const BOX: f64 = 15.3;
const LINE: f64 = 0.787;
const LINE_BYTES: f64 = 1.04;
/// Bytes a cycle along the path that a core shares with its twin.
const CORE_FEED: f64 = 374.0;
/// A shorter line loads the cache as much as one of so many bytes.
const SHORT_LINE: f64 = 91.2;
/// The bytes that each contiguous run adds to the load of reading device memory, and the factor if runs straddle lines.
const RUN_BYTES: f64 = 9.58;
const READ_STRADDLED: f64 = 0.995;

/// For lines that straddle the cache's lines, and for those that straddle its sectors too: the factors on their time
/// in the copy engine, on their way into the core, and in the cache.
const ISSUE_ASKEW: f64 = 1.34;
const ARRIVAL_STRADDLED: f64 = 2.43;
const ARRIVAL_ASKEW: f64 = 2.89;
const LOAD_STRADDLED: f64 = 1.08;
const LOAD_ASKEW: f64 = 1.13;
/// Neighbouring cores that ask for one line share the answer, unless it straddles sectors. This share of the lines
/// that straddle only cache lines is not shared either.
const APART_STRADDLED: f64 = 0.448;

#[derive(Clone, Copy, Debug)]
pub(super) struct Feed {
    /// The tile's lines of up to 128 bytes, its bytes, and whether the lines run along K.
    pub lines: f64,
    pub bytes: f64,
    pub along_k: bool,
    /// The pieces into which the lines cut the tile's rows.
    pub pieces: f64,
    /// The elements in a line, and the bytes that it counts as.
    pub length: u64,
    pub width: f64,
    /// A line's time in the copy engine, and the whole tile's on its way into the core.
    pub issue: f64,
    pub arrival: f64,
    /// The factor on a line's load on the cache, and the share of lines for which every core asks by itself.
    pub load: f64,
    pub apart: f64,
    /// For each of the factor's rows: its load on device memory, and the bytes that a repack moves.
    pub read: f64,
    pub repacked: f64,
    /// Whether the cache is told to drop it, if only one cluster reads each tile.
    pub may_pass: bool,
    /// The most blocks that can share it on the same kernel.
    pub most_sharers: u32,
}

impl Feed {
    /// The feed of a design for the `job` as the caller gave it.
    pub(super) fn new(job: &Job, design: &Design, target: &Target, side: usize) -> Self {
        let (plan, factor, own) =
            (&design.plan, &design.job.factors[side], side ^ usize::from(design.plan.swap));
        let (extent, layout) =
            ([plan.tile[side], design.job.stored(plan, side).tile[2]], design.formats[side].layout);
        let run = extent[factor.axis()] * factor.dtype.bytes();
        let width = match plan.loader {
            Loading::Tma => layout.width,
            _ if factor.is_contiguous() => gcd(run, 128),
            _ => factor.dtype.bytes(),
        };
        let [issue, arrival, load, apart, read] = match factor.line_alignment() {
            alignment if alignment >= width => [1.0, 1.0, 1.0, 0.0, 1.0],
            32.. => [1.0, ARRIVAL_STRADDLED, LOAD_STRADDLED, APART_STRADDLED, READ_STRADDLED],
            _ => [ISSUE_ASKEW, ARRIVAL_ASKEW, LOAD_ASKEW, 1.0, READ_STRADDLED],
        };
        let bytes = f64::from(extent[0] * extent[1] * factor.dtype.bytes());
        let stored = job.footprint(&job.factors[own]) / job.factors[own].size[0].max(1) as f64;
        let widened = f64::from(factor.dtype.bytes()) / f64::from(job.factors[own].dtype.bytes());
        Self {
            lines: bytes / f64::from(width),
            bytes,
            along_k: factor.axis() == 1,
            pieces: f64::from(if factor.axis() == 1 { extent[0] } else { run / width }),
            length: (width / factor.dtype.bytes()).max(1).into(),
            width: f64::from(width).max(SHORT_LINE),
            issue: issue * (LINE + LINE_BYTES * f64::from(width) / 128.0)
                + BOX / f64::from(layout.rows.max(1)),
            arrival: arrival * bytes / CORE_FEED,
            load,
            apart,
            read: read * stored * (1.0 + RUN_BYTES / f64::from(run.max(64))),
            repacked: if plan.repack[side] { stored * (1.0 + widened) } else { 0.0 },
            may_pass: plan.loader == Loading::Tma && passes_once(&design.job, side, 1, target),
            most_sharers: most_sharers(design, side),
        }
    }
}
