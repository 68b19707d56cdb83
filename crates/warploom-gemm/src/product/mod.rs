//! Tile products: from a stage's two tiles to each warp's sums.
//!
//! A warp's share of each factor is a few *pieces* for each inner step along K, so that one set of schedules serves
//! every product. Its sums are a few *bands* of rows, so that one set of epilogues does too.

mod accumulate;
mod atoms;
mod registers;

use std::ops::Range;

use warploom_core::{DType, Result, ensure, error};
use warploom_kernel::{Atom, Descriptor, Digit, Family, Fragment, Layout, Target, Value};

pub(crate) use accumulate::Confined;
pub use accumulate::{Accumulate, MinPlus};
pub(crate) use atoms::vector_depth;

use crate::Plan;
use crate::design::Design;
use crate::loader::Wants;
use crate::plan::AtomKind;
use crate::scheduler::Work;
use crate::tile::{Cells, Format};

/// The sizes of a product.
#[derive(Clone, Debug)]
pub(crate) struct Geometry {
    pub atom: Option<Atom>,
    /// The warps that multiply together, one below the other.
    pub group: u32,
    /// The rows and columns of a group's sums.
    pub span: [u32; 2],
    /// The pieces of each factor, and the rows that a lane or an atom covers in one.
    pub pieces: [u32; 2],
    pub piece_rows: [u32; 2],
    /// The inner steps in a stage.
    pub depth: u32,
    pub bands: Bands,
    /// The registers of a thread's sums, and of its pieces for one inner step.
    pub sum_registers: u32,
    pub piece_registers: u32,
}

/// A warp's sums as dense bands that span its columns.
#[derive(Clone, Debug)]
pub(crate) struct Bands {
    pub count: u32,
    pub rows: u32,
    /// The rows from one band to the next.
    pub step: u32,
    /// A band can be cut at multiples of so many columns.
    pub grain: u32,
    /// Which lane holds what of one grain, unless that is opaque.
    pub layout: Option<Layout>,
}

/// Part of one factor for one inner step.
#[derive(Clone)]
pub(crate) enum Piece<'k> {
    Values(Vec<Value<'k>>),
    Fragments(Vec<Fragment<'k>>),
    Descriptors(Vec<Descriptor<'k>>),
}

impl<'k> Piece<'k> {
    /// What it holds in ordinary registers.
    pub(crate) fn values(&self) -> &[Value<'k>] {
        if let Self::Values(values) = self { values } else { &[] }
    }
}

/// Neighbouring pieces of one factor.
#[derive(Clone, Copy)]
pub(crate) struct Pieces<'a, 'k> {
    pub first: u32,
    pub pieces: &'a [Piece<'k>],
}

/// Some grains of a band, one after the other.
pub(crate) enum Sums<'k> {
    /// In the slots of the band's layout.
    Values(Vec<Value<'k>>),
    Fragments(Vec<Fragment<'k>>),
}

pub(crate) trait Product<'k> {
    /// Starts the sums afresh, unless [`Self::multiply`] does.
    fn clear(&self);

    /// The same, for a tile of which it may need to know.
    fn start(&self, _work: &dyn Fn() -> Work<'k>) {
        self.clear();
    }

    /// Reads a piece for an inner step, from the stage so many bytes past the first.
    fn load(&self, side: usize, piece: u32, stage: Value<'k>, inner: u32) -> Piece<'k>;

    /// Adds the products of some pieces of A with some of B. Atoms that complete later drop the sums first, unless
    /// `keep` holds.
    fn multiply(&self, a: Pieces<'_, 'k>, b: Pieces<'_, 'k>, keep: Value<'k>);

    /// Ends a stage for some grains of some bands. `wait` returns once their multiplies are complete.
    fn settle(&self, _stage: Value<'k>, _bands: Range<u32>, _grains: Range<u32>, wait: &dyn Fn()) {
        wait();
    }

    /// Starts to read what the next stage's `settle` needs. It comes after this stage's first.
    fn look_ahead(&self) {}

    fn sums(&self, band: u32, grains: Range<u32>) -> Sums<'k>;
}

/// A multiplying warp's place in the warp grid, which counts down M first.
#[derive(Clone, Copy)]
pub(crate) struct Seat<'k> {
    /// The corner of its group's sums in the tile, and of its own first band.
    pub group_corner: [Value<'k>; 2],
    pub corner: [Value<'k>; 2],
    /// Its index among the teams along K, and in its team.
    pub team: Value<'k>,
    pub member: Value<'k>,
}

impl<'k> Seat<'k> {
    pub(crate) fn new(design: &Design, warp: Value<'k>) -> Self {
        let ([tall, wide, teams], Geometry { group, span, bands, .. }) =
            (design.plan.warps, &design.geometry);
        let group_corner = [warp % tall / *group * span[0], warp / tall % wide * span[1]];
        Self {
            group_corner,
            corner: [group_corner[0] + warp % *group * bands.rows, group_corner[1]],
            team: warp / (tall * wide) % teams,
            member: warp % (tall * wide),
        }
    }

    /// Where its share of one side's tile starts.
    pub(crate) fn in_stage(&self, plan: &Plan, side: usize) -> [Value<'k>; 2] {
        [self.group_corner[side], self.team * (plan.tile[2] / plan.warps[2])]
    }
}

impl Bands {
    /// A lane's cells in so many grains from a corner.
    pub(crate) fn cells<'k>(&self, grains: u32, corner: [Value<'k>; 2]) -> Option<Cells<'k>> {
        let layout = self.layout.as_ref()?.tiled([], [Digit::columns(grains, self.grain)]);
        Some(Cells::new(&layout, corner[0].builder().lane(), corner))
    }
}

/// The type in which an atom of that kind multiplies. fp8 is widened, unless the warps are free to promote the few
/// bits that an fp8 unit keeps of a sum while it works.
pub(crate) fn atom_input(kind: AtomKind, compute: DType) -> DType {
    let is_widened = matches!(compute, DType::E4M3 | DType::E5M2) && kind != AtomKind::Matrix(Family::Wgmma);
    if is_widened { DType::F16 } else { compute }
}

/// The target's atoms of one kind for a type.
pub(crate) fn atoms_of(target: &Target, kind: AtomKind, compute: DType) -> impl Iterator<Item = &Atom> {
    target
        .atoms
        .iter()
        .filter(move |atom| AtomKind::Matrix(atom.family) == kind && atom.input == atom_input(kind, compute))
}

/// What the plan's kind of product asks of its stages. `custom` is whether the caller gives the accumulate step.
pub(crate) fn wants(plan: &Plan, target: &Target, compute: DType, custom: bool) -> Result<Wants> {
    let AtomKind::Matrix(family) = plan.atom else {
        return Ok(match compute {
            DType::I8 | DType::U8 if !custom => Wants { dtype: compute, widens: false, axis: 1, turns: true },
            _ => Wants { dtype: compute.sum_type(), widens: true, axis: 0, turns: true },
        });
    };
    let atom = atoms_of(target, plan.atom, compute).next().ok_or_else(|| {
        error!(
            Unsupported,
            "{} has no {family} atom for {compute}. Leave the atom to the planner.", target.name
        )
    })?;
    Ok(Wants {
        dtype: atom.input,
        widens: false,
        axis: 1,
        turns: !atom.completes_later() || atom.input.bytes() == 2,
    })
}

/// The plan's matrix atom, if it has one.
pub(crate) fn atom_of<'t>(plan: &Plan, target: &'t Target, compute: DType) -> Result<Option<&'t Atom>> {
    if plan.atom == AtomKind::Fma {
        ensure!(
            plan.shape == [1; 3],
            Unsupported,
            "shape is for matrix atoms. With atom=fma, set tile, warps and lanes."
        );
        return Ok(None);
    }
    let atoms = || atoms_of(target, plan.atom, compute);
    atoms().find(|atom| atom.shape == plan.shape).map(Some).ok_or_else(|| {
        let ([m, n, k], some) = (plan.shape, atoms().take(4).map(Atom::to_string).collect::<Vec<_>>());
        error!(
            Unsupported,
            "{} has no such atom of shape {m}x{n}x{k}. Among its atoms: {}.",
            target.name,
            some.join(", ")
        )
    })
}

impl Geometry {
    pub(crate) fn new(
        plan: &Plan,
        target: &Target,
        atom: Option<&Atom>,
        wants: Wants,
        formats: &[Format; 2],
    ) -> Result<Self> {
        let ([m, n, k], [tall, wide, teams]) = (plan.tile, plan.warps);
        ensure!(
            m.is_multiple_of(tall) && n.is_multiple_of(wide) && k.is_multiple_of(teams * plan.kstep),
            Unsupported,
            "tile {m}x{n}x{k} does not divide among {tall}x{wide}x{teams} warps in inner steps of {}",
            plan.kstep
        );
        let depth = k / (teams * plan.kstep);
        match atom {
            Some(atom) => atoms::geometry(plan, target, atom, formats, depth),
            None => registers::geometry(plan, target, wants.dtype, formats, depth),
        }
    }

    /// Whether its multiplies complete later.
    pub(crate) fn is_asynchronous(&self) -> bool {
        self.atom.as_ref().is_some_and(Atom::completes_later)
    }
}

/// The design's product for the warp in that seat, whose first stage has its tiles at those addresses.
pub(crate) fn product<'k>(
    design: &'k Design,
    seat: Seat<'k>,
    tiles: [Value<'k>; 2],
    step: Option<&'k dyn Accumulate>,
) -> Box<dyn Product<'k> + 'k> {
    match &design.geometry.atom {
        Some(atom) => Box::new(atoms::AtomProduct::new(design, atom, seat, tiles)),
        None => Box::new(registers::RegisterProduct::new(design, seat, tiles, step)),
    }
}
