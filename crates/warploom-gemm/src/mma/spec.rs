//! The sizes of a warp's multiplies, and what they ask of the operands.

use warploom_core::{DType, Result, error};
use warploom_kernel::{Atom, Digit, Family, Layout, Target, Value};

use super::{atoms, dequantize, exchange, fma, planes, promote};
use crate::plan::{AtomKind, Loading, Plan, Schedule};
use crate::problem::{Gemm, Requirements, is_fp8};
use crate::stage::Interleaving;
use crate::tile::{Cells, SharedTile};

#[derive(Clone, Debug)]
pub(crate) struct MmaSpec {
    pub(super) unit: Unit,
    /// The type that is multiplied. An atom of f64 may [widen](Self::widens) it further.
    pub dtype: DType,
    /// A consumer's warps along M, N and K.
    pub warps: [u32; 3],
    pub tile: WarpTile,
    /// The K of an inner step, and a warp's inner steps in a stage.
    pub k_inner: u32,
    pub inner_steps: u32,
    /// The inner steps for which the stage has each operand at once. They are fewer if a step fills it several times.
    pub steps_in_a_fill: [u32; 2],
    /// The inner step whose fragments a K loop may carry from one step to the next.
    pub(super) carried_step: u32,
    /// How each operand's parts must lie in a stage, for their accumulators to meet in one thread.
    pub interleavings: [Interleaving; 2],
    /// Whether the warps dequantise the first operand into their fragments.
    pub dequantizes: bool,
    /// If so, about the registers of a fragment that has been read and is still to be dequantised.
    pub encoded_registers: u32,
    /// Whether lanes read the first operand for an asynchronous atom, which cannot read it across K by itself.
    pub transposes: bool,
    /// Whether the accumulators are added to f32 ones after every stage.
    pub promotes: bool,
    /// Whether the operands are planes of f32, so that each step of K takes three multiplies.
    pub in_planes: bool,
    /// Whether lanes take their steps of K in the order that spares f64 its bank conflicts. That changes the rounding.
    pub scatters_k: bool,
    /// The shared memory through which all warps exchange opaque accumulators, if they must.
    pub exchange_bytes: u32,
}

#[derive(Clone, Debug)]
pub(super) enum Unit {
    Atom(Atom),
    Fma(fma::LaneMap),
}

/// The share of a block's tile that one warpgroup takes.
#[derive(Clone, Debug)]
pub(crate) struct WarpTile {
    /// The warps that run an instruction together, one below the other: 4 for `wgmma`, and otherwise 1.
    pub warpgroup: u32,
    /// The rows and columns of their accumulators.
    pub span: [u32; 2],
    /// The fragments of each operand in an inner step, and the rows that a lane or an atom covers in one.
    pub fragments: [u32; 2],
    pub fragment_rows: [u32; 2],
    pub blocks: Blocks,
    /// A thread's registers for its accumulators, and for the fragments of one inner step.
    pub accumulator_registers: u32,
    pub fragment_registers: u32,
}

/// A warp's accumulators as a grid of equal dense blocks.
#[derive(Clone, Debug)]
pub(crate) struct Blocks {
    /// The blocks along M and N.
    pub count: [u32; 2],
    /// The rows from one block to the one below, and the columns in a block.
    pub step: [u32; 2],
    /// The rows in a block. The other warps of a warpgroup hold those between two blocks.
    pub rows: u32,
    /// Which lane holds which element of a block, unless that is opaque.
    pub layout: Option<Layout>,
}

impl Blocks {
    /// The row and column, from a lane's first, of number `index` of its accumulators in one `row` of blocks of `layout`.
    pub(super) fn offset(&self, layout: &Layout, row: u32, index: u32) -> [u32; 2] {
        let [down, across] = layout.offset(index % layout.slot_count());
        [row * self.step[0] + down, index / layout.slot_count() * self.step[1] + across]
    }

    /// This lane's cells in `columns` blocks side by side from `corner` on, unless the layout is opaque.
    pub(crate) fn cells<'k>(&self, columns: u32, corner: [Value<'k>; 2]) -> Option<Cells<'k>> {
        let layout = self.layout.as_ref()?.tiled([], [Digit::columns(columns, self.step[1])]);
        Some(Cells::new(&layout, corner[0].builder().lane(), corner))
    }
}

impl MmaSpec {
    /// Sizes the multiplies of `dtype` by `atom`, or by FMAs, on operands that are staged as `tiles`.
    pub(crate) fn new(
        gemm: &Gemm,
        plan: &Plan,
        target: &Target,
        atom: Option<&Atom>,
        dtype: DType,
        tiles: [SharedTile; 2],
    ) -> Result<Self> {
        let ([m, n, k], [tall, wide, slices], k_inner) = (plan.tile, plan.warps, plan.kstep);
        require!(
            m.is_multiple_of(tall) && n.is_multiple_of(wide) && k.is_multiple_of(slices * k_inner),
            "tile {m}x{n}x{k} does not divide among {tall}x{wide}x{slices} warps in inner steps of {k_inner}"
        );
        let (mut tile, unit) = match atom {
            Some(atom) => (atoms::share(plan, target, atom, tiles)?, Unit::Atom(atom.clone())),
            None => fma::share(plan, target, dtype, tiles).map(|(tile, map)| (tile, Unit::Fma(map)))?,
        };
        let exchanged = atom.filter(|atom| atom.is_opaque() && gemm.is_in_planes());
        if let Some(atom) = exchanged {
            tile.blocks.layout = Some(exchange::layout(plan, atom)?);
        }
        let interleave = |side: usize| {
            Interleaving::new(gemm.operands[side].branches(), tile.span[side], tile.blocks.step[side])
        };
        let codes = gemm.operands[0].codes().filter(|_| plan.loader == Loading::Tma);
        let inner_steps = k / (slices * k_inner);
        let mut spec = Self {
            interleavings: [interleave(0)?, interleave(1)?],
            unit,
            dtype,
            warps: plan.warps,
            tile,
            k_inner,
            inner_steps,
            steps_in_a_fill: plan.fills.0.map(|fills| inner_steps / fills),
            carried_step: if plan.schedule == Schedule::Rotated { inner_steps - 1 } else { 0 },
            dequantizes: codes.is_some(),
            encoded_registers: codes.map_or(0, |codes| dequantize::encoded_registers(codes, k_inner)),
            transposes: atom.is_some_and(|atom| !reads_across_k(atom)) && tiles[0].axis == 0,
            promotes: gemm.promotes(dtype),
            in_planes: gemm.is_in_planes(),
            scatters_k: !gemm.batch_invariant && dtype == DType::F64 && atoms::may_scatter_k(plan),
            exchange_bytes: exchanged
                .map_or(0, |atom| exchange::buffer(atom).layout.bytes() * plan.consumer_warps()),
        };
        let totals = spec.tile.accumulator_registers * u32::from(plan.serial > 1);
        if spec.promotes {
            spec.tile.accumulator_registers += promote::registers(&spec, gemm, plan.tile, target)?;
        }
        if spec.in_planes {
            planes::check(&spec, target, k)?;
            // The cross terms have a third set of accumulators.
            spec.tile.accumulator_registers += spec.tile.accumulator_registers / 2;
            spec.tile.fragment_registers *= 2;
        }
        if spec.transposes {
            // One fragment is multiplied while the next is read, and a lane has half a word for each step of K.
            spec.tile.fragment_registers = k_inner;
        }
        if let Some(codes) = codes {
            spec.tile.fragment_registers = dequantize::registers(&spec, codes, k)?;
        }
        spec.tile.accumulator_registers += totals;
        Ok(spec)
    }

    pub(crate) fn atom(&self) -> Option<&Atom> {
        if let Unit::Atom(atom) = &self.unit { Some(atom) } else { None }
    }

    /// The K from a warp's first inner step to step `inner`, within the stage's tile on `side`.
    pub(super) fn depth_of(&self, side: usize, inner: u32) -> u32 {
        // Planes take two inner steps' room for each.
        self.k_inner * if self.in_planes { inner } else { inner % self.steps_in_a_fill[side] }
    }

    /// Whether an atom of f64 multiplies f32, which each lane widens after it has read a fragment. Products are then
    /// exact, and each sum is rounded to f32 once, as it leaves the accumulators.
    pub(crate) fn widens(&self) -> bool {
        self.dtype == DType::F32 && self.atom().is_some_and(|atom| atom.input == DType::F64)
    }

    /// Whether its multiplies run on after they are issued, as `wgmma` does.
    pub(crate) fn is_asynchronous(&self) -> bool {
        self.atom().is_some_and(|atom| atom.is_asynchronous)
    }

    /// Whether all atoms take turns with one set of accumulators, which is promoted as each completes.
    pub(super) fn shares_accumulators(&self) -> bool {
        self.is_asynchronous() && self.promotes && !self.in_planes
    }

    /// A thread's registers for the accumulators of one instruction, if that is asynchronous.
    pub(crate) fn in_flight_registers(&self) -> Option<u32> {
        self.atom()
            .filter(|atom| atom.is_asynchronous)
            .map(|atom| atom.shape[0] * atom.shape[1] / atom.threads)
    }

    /// The fewest registers with which its instruction assembles. ptxas asks 64 for an f64 `mma.sync` of 16 rows.
    pub(crate) fn least_registers(&self) -> u32 {
        let is_wide = |atom: &Atom| (atom.family, atom.input, atom.shape[0]) == (Family::Mma, DType::F64, 16);
        if self.atom().is_some_and(is_wide) { 64 } else { 0 }
    }

    /// A thread's registers for accumulators and fragments, if it reads fragments by `schedule`.
    pub(crate) fn registers(&self, schedule: Schedule) -> u32 {
        // The driver reads an opaque fragment ahead only as registers come free.
        let reads_ahead = schedule.reads_ahead() && self.tile.blocks.layout.is_some();
        self.tile.accumulator_registers + (1 + u32::from(reads_ahead)) * self.tile.fragment_registers
    }
}

/// The type in which an atom of `kind` multiplies `compute`. An fp8 unit keeps few bits of an accumulator, so fp8 is
/// widened unless the warps are free to promote while the unit works. `mma` has no atom for f32, but one for f64.
pub(crate) fn atom_input(kind: AtomKind, compute: DType) -> DType {
    match kind {
        AtomKind::Matrix(Family::Mma) if compute == DType::F32 => DType::F64,
        AtomKind::Matrix(Family::Wgmma) => compute,
        _ if is_fp8(compute) => DType::F16,
        _ => compute,
    }
}

/// The atoms of `kind` with which `target` can multiply `compute`. f32 takes none that is slower than its FMAs.
pub(crate) fn atoms_of(target: &Target, kind: AtomKind, compute: DType) -> impl Iterator<Item = &Atom> {
    let keeps_up = move |atom: &&Atom| atom.input == compute || atom.rate >= target.hardware.f32_rate;
    atoms_for(target, kind, [atom_input(kind, compute); 2]).filter(keeps_up)
}

/// The atoms of `kind` on `target` whose A and B have the types `inputs`.
fn atoms_for(target: &Target, kind: AtomKind, inputs: [DType; 2]) -> impl Iterator<Item = &Atom> {
    let suits =
        move |atom: &&Atom| AtomKind::Matrix(atom.family) == kind && [atom.input, atom.b_input] == inputs;
    target.atoms.iter().filter(suits)
}

/// What an atom of `kind` asks of operands of `compute`. `custom` is whether the caller gives the accumulate step.
pub(crate) fn requirements(
    kind: AtomKind,
    target: &Target,
    compute: DType,
    custom: bool,
) -> Result<Requirements> {
    let along_k = |dtype, transposes| Requirements { dtype, widens: false, axis: 1, transposes };
    let AtomKind::Matrix(family) = kind else {
        return Ok(match compute {
            DType::I8 | DType::U8 if !custom => along_k(compute, true),
            _ => Requirements { dtype: compute.sum_type(), widens: true, axis: 0, transposes: true },
        });
    };
    let name = &target.name;
    let lacking =
        || error!(Unsupported, "{name} has no {family} atom for {compute}. Leave the atom to the planner.");
    let atom = atoms_of(target, kind, compute).next().ok_or_else(lacking)?;
    let staged = if compute == DType::F32 { compute } else { atom.input };
    Ok(along_k(staged, reads_across_k(atom)))
}

/// Whether `atom` takes tiles that are not contiguous along K. `wgmma` does only if their elements have 16 bits.
fn reads_across_k(atom: &Atom) -> bool {
    !atom.is_asynchronous || atom.input.bytes() == 2
}

/// The matrix atom that `plan` names for `compute`, or `None` for FMAs. The operands are `staged` in these types.
pub(crate) fn atom_of<'t>(
    plan: &Plan,
    target: &'t Target,
    compute: DType,
    staged: [DType; 2],
) -> Result<Option<&'t Atom>> {
    if plan.atom == AtomKind::Fma {
        let way_out = "With atom=fma, set tile, warps and lanes.";
        require!(plan.shape == [1; 3], "shape is for matrix atoms. {way_out}");
        return Ok(None);
    }
    let inputs = if staged.into_iter().all(is_fp8) { staged } else { [atom_input(plan.atom, compute); 2] };
    let (atoms, name) = (|| atoms_for(target, plan.atom, inputs), &target.name);
    atoms().find(|atom| atom.shape == plan.shape).map(Some).ok_or_else(|| {
        let ([m, n, k], some) = (plan.shape, Vec::from_iter(atoms().take(4).map(Atom::to_string)).join(", "));
        error!(Unsupported, "{name} has no such atom of shape {m}x{n}x{k}. Among its atoms: {some}.")
    })
}
