//! The product on a matrix unit, for any atom: its record says where each factor comes from.

use std::ops::Range;

use warploom_core::{DType, Result, ensure};
use warploom_kernel::{
    Atom, Builder, Capability, Descriptor, Digit, Family, Fragment, Layout, MmaOperand, Role, Space, Target,
    Value,
};

use super::{Bands, Geometry, Piece, Pieces, Product, Seat, Sums};
use crate::Plan;
use crate::design::Design;
use crate::plan::Schedule;
use crate::tile::{Cells, Element, Format, gcd};

const ROLES: [Role; 2] = [Role::A, Role::B];

pub(super) fn geometry(
    plan: &Plan,
    target: &Target,
    atom: &Atom,
    formats: &[Format; 2],
    depth: u32,
) -> Result<Geometry> {
    let (warp_size, [m, n, k]) = (target.hardware.warp_size, atom.shape);
    let group = atom.threads / warp_size;
    ensure!(
        plan.warps[0].is_multiple_of(group),
        Unsupported,
        "{atom} takes {group} warps along M, which does not divide {}",
        plan.warps[0]
    );
    let span = [plan.tile[0] / plan.warps[0] * group, plan.tile[1] / plan.warps[1]];
    ensure!(
        span[0].is_multiple_of(m) && span[1].is_multiple_of(n) && plan.kstep.is_multiple_of(k),
        Unsupported,
        "{atom} does not divide the {}x{}x{} that its threads take in an inner step. Change the tile, warps or kstep.",
        span[0],
        span[1],
        plan.kstep
    );
    ensure!(
        !atom.completes_later() || plan.schedule == Schedule::Simple,
        Unsupported,
        "{atom} reads the stage by itself, so there are no fragments to schedule. Use schedule=simple."
    );
    for (format, role) in formats.iter().zip(ROLES) {
        let line = atom.extent(role)[format.axis] * atom.input.bytes();
        ensure!(
            !atom.is_opaque() || format.layout.pitch.is_multiple_of(line.min(16)),
            Unsupported,
            "{atom} needs lines on {} bytes, but the stage's are {} apart",
            line.min(16),
            format.layout.pitch
        );
    }
    let repeats = [span[0] / m, span[1] / n];
    // ptxas 13.0 may start a loop with such an atom, and not wait for the sum that the last iteration ended on.
    ensure!(
        (atom.family, atom.input) != (Family::Mma, DType::F64) || repeats != [1, 1],
        Unsupported,
        "NVIDIA's compiler can drop terms if a warp has only one {atom}. Use a larger tile or fewer warps."
    );
    let factor_words = ROLES.map(|role| match atom.layout(role) {
        _ if atom.completes_later() => 0,
        Some(layout) => layout.slot_count() * atom.input.bytes() / 4,
        None => (atom.shape[role as usize] * k * atom.input.bytes()).div_ceil(4 * warp_size),
    });
    // A piece is two atoms where one alone would not fill a read of four words.
    let per_piece = [0, 1].map(|side| {
        1 + u32::from(factor_words[side] * plan.kstep / k == 2 && repeats[side].is_multiple_of(2))
    });
    let layout = atom.layout(Role::Accumulator).map(|layout| first_warp(layout, warp_size));
    let grain = layout.as_ref().map_or(n, |layout| grain(layout, n));
    let layout = layout.map(|layout| {
        Layout::new(layout.threads, layout.slots.into_iter().filter(|digit| digit.step[1] < grain))
    });
    Ok(Geometry {
        atom: Some(atom.clone()),
        group,
        span,
        pieces: [0, 1].map(|side| repeats[side] / per_piece[side]),
        piece_rows: [per_piece[0] * m, per_piece[1] * n],
        depth,
        bands: Bands { count: repeats[0], rows: m / group, step: m, grain, layout },
        sum_registers: span[0] * span[1] / atom.threads * atom.dtype(Role::Accumulator).bytes() / 4,
        piece_registers: (repeats[0] * factor_words[0] + repeats[1] * factor_words[1]) * plan.kstep / k,
    })
}

/// If each lane reads its part of an atom's factors by itself, from one row: the K at which that is a whole vector.
pub(crate) fn vector_depth(atom: &Atom, target: &Target) -> Option<u32> {
    let (a, b) = (atom.layout(Role::A)?, atom.layout(Role::B)?);
    let in_one_row = a.slots == b.slots && a.slots.iter().all(|digit| digit.step[0] == 0);
    let atoms = (16 / (a.slot_count() * atom.input.bytes())).max(1);
    (in_one_row && !target.has(Capability::LoadMatrices)).then_some(atoms * atom.shape[2])
}

/// Such a factor's layout for so many atoms along K, with K dealt to the lanes afresh in whole vectors. The sum does
/// not care which term a slot holds, as long as A and B agree.
fn in_vectors(layout: &Layout, terms: u32, vector: u32) -> Layout {
    let held = layout.slot_count() * terms;
    let (run, mut threads) = (gcd(held, vector), layout.threads.clone());
    let mut dealt = run;
    for digit in threads.iter_mut().filter(|digit| digit.step[1] > 0) {
        digit.step[1] = dealt;
        dealt *= digit.size;
    }
    Layout::new(threads, [Digit::columns(run, 1), Digit::columns(held / run, dealt)])
}

/// The layout of the first warp's lanes.
fn first_warp(layout: &Layout, warp_size: u32) -> Layout {
    let mut lanes = 1;
    let within = layout.threads.iter().take_while(|digit| {
        lanes *= digit.size;
        lanes <= warp_size
    });
    Layout::new(within.copied(), layout.slots.iter().copied())
}

/// The columns after which a sum's layout of `n` columns repeats in its slots.
fn grain(layout: &Layout, n: u32) -> u32 {
    layout.slots.last().filter(|digit| digit.size * digit.step[1] == n).map_or(n, |digit| digit.step[1])
}

pub(super) struct AtomProduct<'k> {
    k: &'k Builder,
    design: &'k Design,
    atom: &'k Atom,
    /// This warp's corner in each side's tile, and the tile's address in the first stage.
    corners: [[Value<'k>; 2]; 2],
    tiles: [Value<'k>; 2],
    descriptors: Option<[Descriptor<'k>; 2]>,
    /// Each side's opaque fragments for a stage's first inner step. They are fixed, so that a loop can carry them.
    leading: [Vec<Fragment<'k>>; 2],
    sums: Vec<Vec<Fragment<'k>>>,
}

impl<'k> AtomProduct<'k> {
    pub(super) fn new(design: &'k Design, atom: &'k Atom, seat: Seat<'k>, tiles: [Value<'k>; 2]) -> Self {
        let (k, span) = (tiles[0].builder(), design.geometry.span);
        let describe = |side: usize| {
            Descriptor::new(tiles[side], &design.formats[side].layout, design.formats[side].major())
        };
        // Atoms whose sums are promoted as each completes take turns with one set of registers.
        let shared = (atom.completes_later() && design.job.promotes(atom.input))
            .then(|| k.fragment(atom, Role::Accumulator));
        let sum = |_| shared.unwrap_or_else(|| k.fragment(atom, Role::Accumulator));
        let row = |_| (0..span[1] / atom.shape[1]).map(sum).collect();
        let leading = [0, 1].map(|side| {
            let count = span[side] / atom.shape[side] * design.plan.kstep / atom.shape[2];
            (0..count).filter(|_| atom.is_opaque()).map(|_| k.fragment(atom, ROLES[side])).collect()
        });
        Self {
            k,
            design,
            atom,
            leading,
            corners: [0, 1].map(|side| seat.in_stage(&design.plan, side)),
            tiles,
            descriptors: atom.completes_later().then(|| [describe(0), describe(1)]),
            sums: (0..span[0] / atom.shape[0]).map(row).collect(),
        }
    }

    /// The atoms in a piece, along its rows and along K.
    fn repeats(&self, side: usize) -> [u32; 2] {
        [
            self.design.geometry.piece_rows[side] / self.atom.shape[side],
            self.design.plan.kstep / self.atom.shape[2],
        ]
    }

    /// Each atom's index along a side, with its factors along the inner step's K.
    fn factors<'a>(&self, side: usize, pieces: Pieces<'a, 'k>) -> Vec<(usize, Vec<MmaOperand<'a, 'k>>)> {
        let [rows, terms] = self.repeats(side).map(|count| count as usize);
        let of_piece = |piece: &'a Piece<'k>| -> Vec<_> {
            match piece {
                Piece::Values(words) => {
                    words.chunks(words.len() / (rows * terms)).map(MmaOperand::Words).collect()
                }
                Piece::Fragments(fragments) => fragments.iter().copied().map(MmaOperand::Fragment).collect(),
                Piece::Descriptors(descriptors) => {
                    descriptors.iter().copied().map(MmaOperand::Shared).collect()
                }
            }
        };
        let all: Vec<_> = pieces.pieces.iter().flat_map(of_piece).collect();
        (pieces.first as usize * rows..).zip(all.chunks(terms).map(<[_]>::to_vec)).collect()
    }
}

impl<'k> Product<'k> for AtomProduct<'k> {
    fn clear(&self) {
        if !self.atom.completes_later() {
            self.sums.iter().flatten().for_each(|sum| sum.fill(0));
        }
    }

    fn load(&self, side: usize, piece: u32, stage: Value<'k>, inner: u32) -> Piece<'k> {
        let (k, atom, format) = (self.k, self.atom, &self.design.formats[side]);
        let ([rows, terms], [row, depth]) = (self.repeats(side), self.corners[side]);
        let corner =
            [row + piece * self.design.geometry.piece_rows[side], depth + inner * self.design.plan.kstep];
        let repeats = [Digit::columns(terms, atom.shape[2]), Digit::rows(rows, atom.shape[side])];
        let atoms = Layout::new([], repeats);
        let offsets = (0..atoms.slot_count()).map(|index| atoms.offset(index));
        if let Some(descriptors) = self.descriptors {
            // Each atom starts on a multiple of 8 lines, where the swizzle moves nothing.
            let describe =
                |offset| descriptors[side].advanced(stage / 16).advanced(format.offset(corner, offset) / 16);
            return Piece::Descriptors(offsets.map(describe).collect());
        }
        let tile = self.tiles[side] + stage;
        let Some(layout) = atom.layout(ROLES[side]) else {
            let load = |(offset, index): ([u32; 2], u32)| {
                let fragment = if inner == 0 {
                    self.leading[side][index as usize]
                } else {
                    k.fragment(atom, ROLES[side])
                };
                fragment.load(
                    Space::Shared,
                    tile + format.offset(corner, offset),
                    format.layout.pitch,
                    format.major(),
                );
                fragment
            };
            return Piece::Fragments(offsets.zip(piece * rows * terms..).map(load).collect());
        };
        let layout = match vector_depth(atom, k.target()) {
            Some(_) => in_vectors(layout, terms, 16 / atom.input.bytes()).tiled([], [repeats[1]]),
            None => layout.tiled([], repeats),
        };
        let cells = Cells::new(&layout, k.lane(), corner);
        Piece::Values(Element::join(atom.input, &format.read(tile, &cells)))
    }

    fn multiply(&self, a: Pieces<'_, 'k>, b: Pieces<'_, 'k>, keep: Value<'k>) {
        let (a, mut b) = (self.factors(0, a), self.factors(1, b));
        for term in 0..a[0].1.len() {
            for (row, a) in &a {
                for (column, b) in &b {
                    let sum = self.sums[*row][*column];
                    if term == 0 && self.atom.completes_later() {
                        sum.accumulate_if(keep, a[term], b[term]);
                    } else {
                        sum.accumulate(a[term], b[term]);
                    }
                }
                // Back and forth, so that the next row starts on a factor that was just read.
                b.reverse();
            }
        }
    }

    fn sums(&self, band: u32, grains: Range<u32>) -> Sums<'k> {
        let (row, bands) = (&self.sums[band as usize], &self.design.geometry.bands);
        let Some(layout) = &bands.layout else {
            return Sums::Fragments(grains.map(|grain| row[grain as usize]).collect());
        };
        let (per_atom, slots) = (self.atom.shape[1] / bands.grain, layout.slot_count());
        let grain = |grain: u32| {
            (0..slots).map(move |slot| row[(grain / per_atom) as usize].get(grain % per_atom * slots + slot))
        };
        Sums::Values(grains.flat_map(grain).collect())
    }
}
