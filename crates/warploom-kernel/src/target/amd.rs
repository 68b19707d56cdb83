//! AMD's architectures. Layouts follow AMD's matrix instruction calculator.
//!
//! The hardware gives a lane neighbours along the *first* operand's axis, whereas wide stores need neighbours along
//! N. So the atoms here describe the instruction with its operands exchanged, B first, which transposes the
//! accumulator. Only RDNA 3, where a lane holds no neighbours at all, takes A first.

use warploom_core::DType::{self, BF16, F16, F32, I8, U8};

use super::{Atom, Capability, Digit, Family, Hardware, Isa, Layout, Target};

/// Processors that share their matrix instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Generation {
    Cdna2,
    Cdna3,
    Cdna4,
    Rdna3,
    Rdna4,
}

use Generation::*;

impl Generation {
    /// `None` for a processor of which we know only what all of them share.
    pub(crate) fn of(gfx: u32) -> Option<Self> {
        Some(match gfx {
            0x90a => Cdna2,
            0x942 => Cdna3,
            0x950 => Cdna4,
            0x1100..=0x1103 | 0x1150..=0x1153 => Rdna3,
            0x1200 | 0x1201 => Rdna4,
            _ => return None,
        })
    }
}

/// A typical card of a generation.
struct Card {
    name: &'static str,
    model: &'static str,
    sm_count: u32,
    shared_kib: u32,
    megahertz: u32,
    bandwidth: u32,
    l2_mib: u32,
    /// Multiply-adds by one SM in one cycle, without its matrix unit: f32 and f64.
    rates: [u32; 2],
}

/// By [`Generation`]. An MI250X is two such devices.
#[rustfmt::skip]
const CARDS: [Card; 5] = [
    Card { name: "gfx90a",  model: "MI250X",      sm_count: 110, shared_kib: 64,  megahertz: 1700, bandwidth: 1638, l2_mib: 8,   rates: [64, 64] },
    Card { name: "gfx942",  model: "MI300X",      sm_count: 304, shared_kib: 64,  megahertz: 2100, bandwidth: 5300, l2_mib: 256, rates: [64, 64] },
    Card { name: "gfx950",  model: "MI355X",      sm_count: 256, shared_kib: 160, megahertz: 2400, bandwidth: 8000, l2_mib: 256, rates: [64, 64] },
    Card { name: "gfx1100", model: "RX 7900 XTX", sm_count: 96,  shared_kib: 64,  megahertz: 2500, bandwidth: 960,  l2_mib: 96,  rates: [64, 2] },
    Card { name: "gfx1201", model: "RX 9070 XT",  sm_count: 64,  shared_kib: 64,  megahertz: 2970, bandwidth: 640,  l2_mib: 64,  rates: [64, 2] },
];

/// Each target's name, and that of its card.
pub(super) fn names() -> impl Iterator<Item = [&'static str; 2]> {
    CARDS.iter().map(|card| [card.name, card.model])
}

pub(super) fn named(name: &str) -> Option<Target> {
    names().any(|[known, _]| known == name).then(|| Target::amd(name))?
}

impl Target {
    /// Any AMD processor from gfx900 on, by LLVM's name for it. One of an unknown generation has no matrix
    /// instructions, and nothing else that its compiler might lack.
    pub fn amd(name: &str) -> Option<Self> {
        let gfx = u32::from_str_radix(name.strip_prefix("gfx")?, 16).ok().filter(|&gfx| gfx >= 0x900)?;
        let generation = Generation::of(gfx);
        let is_rdna = gfx >= 0x1000;
        let card = &CARDS[generation.unwrap_or(if is_rdna { Rdna3 } else { Cdna2 }) as usize];
        let hardware = Hardware {
            sm_count: card.sm_count,
            warp_size: if is_rdna { 32 } else { 64 },
            max_threads: 1024,
            max_cluster: 1,
            // A grid's size is counted in threads, in 32 bits.
            max_blocks: u32::MAX / 1024,
            threads_per_sm: if is_rdna { 1024 } else { 2048 },
            shared_per_block: card.shared_kib << 10,
            shared_per_sm: card.shared_kib << 10,
            registers_per_thread: 256,
            // LLVM holds each address that a loop uses, rather than recompute it.
            register_overhead: 33,
            registers_per_sm: match gfx {
                0x90a | 0x942 | 0x950 => 128 << 10,
                0x1100 | 0x1101 | 0x1151 | 0x1200 | 0x1201 => 96 << 10,
                _ => 64 << 10,
            },
            spill_free_registers: None,
            has_watchdog: false,
            megahertz: card.megahertz,
            bandwidth: card.bandwidth,
            l2_bytes: card.l2_mib << 20,
            f32_rate: card.rates[0],
            f64_rate: card.rates[1],
        };
        let capabilities = [
            (Capability::F64, true),
            (Capability::F16Conversions, true),
            (Capability::Shuffles, true),
            (Capability::Dot4, generation.is_some()),
            (Capability::BufferStores, generation.is_some()),
            (Capability::NarrowBf16, generation == Some(Cdna4)),
        ];
        Some(Self {
            name: format!("gfx{gfx:x}"),
            isa: Isa::AmdGpu { gfx },
            hardware,
            capabilities: capabilities.into_iter().filter_map(|(what, has)| has.then_some(what)).collect(),
            atoms: generation.map(atoms).unwrap_or_default().into(),
        })
    }
}

fn atoms(generation: Generation) -> Vec<Atom> {
    // Each type with the K of its 16x16 instruction, and its rate.
    let squares: &[(DType, u32, u32)] = match generation {
        Cdna2 => &[(F16, 16, 512), (BF16, 16, 512), (F32, 4, 128), (I8, 16, 512)],
        Cdna3 => &[(F16, 16, 1024), (BF16, 16, 1024), (F32, 4, 128), (I8, 32, 2048)],
        Cdna4 => &[
            (F16, 32, 2048),
            (BF16, 32, 2048),
            (F16, 16, 1024),
            (BF16, 16, 1024),
            (F32, 4, 128),
            (I8, 64, 4096),
            (I8, 32, 2048),
        ],
        Rdna3 => return [F16, BF16, I8, U8].map(rdna3_wmma).into(),
        Rdna4 => return [F16, BF16, I8, U8].map(rdna4_wmma).into(),
    };
    let both = |&(input, k, rate): &_| [mfma(input, 16, k, rate), mfma(input, 32, k / 2, rate)];
    let flushing =
        |atom: Atom| Atom { flushes_subnormals: generation == Cdna2 && atom.input.bytes() == 2, ..atom };
    squares.iter().flat_map(both).chain([F16, BF16].map(batched_mfma)).map(flushing).collect()
}

/// Lanes go down the rows first, and then share out K. A lane holds runs of 4 of one row of the accumulator.
fn mfma(input: DType, size: u32, k: u32, rate: u32) -> Atom {
    let groups = 64 / size;
    let run = k / groups;
    let operand = Layout::new([Digit::rows(size, 1), Digit::columns(groups, run)], [Digit::columns(run, 1)]);
    let accumulator = Layout::new(
        [Digit::rows(size, 1), Digit::columns(groups, 4)],
        [Digit::columns(4, 1), Digit::columns(size / (4 * groups), 4 * groups)],
    );
    let layouts = [operand.clone(), operand, accumulator].map(Some);
    Atom::new(Family::Mfma, [size, size, k], input, 64, layouts, rate)
}

/// Sixteen independent 4x4x4 products, of four lanes each, side by side along N. All are given the same A.
fn batched_mfma(input: DType) -> Atom {
    let four = [Digit::columns(4, 1)];
    let a = Layout::new([Digit::rows(4, 1), Digit::copies(16)], four);
    let b = Layout::new([Digit::rows(64, 1)], four);
    let accumulator = Layout::new([Digit::rows(4, 1), Digit::columns(16, 4)], four);
    let layouts = [a, b, accumulator].map(Some);
    Atom::new(Family::Mfma, [4, 64, 4], input, 64, layouts, 512)
}

/// Both halves of the wave hold whole operands, and take turns at the accumulator's rows.
fn rdna3_wmma(input: DType) -> Atom {
    let operand = Layout::new([Digit::rows(16, 1), Digit::copies(2)], [Digit::columns(16, 1)]);
    let accumulator = Layout::new([Digit::columns(16, 1), Digit::rows(2, 1)], [Digit::rows(8, 2)]);
    wmma(input, operand, accumulator, 256)
}

/// The halves of the wave take turns at K, 8 bytes at a time, and each hold half of every row of the accumulator.
fn rdna4_wmma(input: DType) -> Atom {
    let run = 8 / input.bytes();
    let operand = Layout::new(
        [Digit::rows(16, 1), Digit::columns(2, run)],
        [Digit::columns(run, 1), Digit::columns(8 / run, 2 * run)],
    );
    let accumulator = Layout::new([Digit::rows(16, 1), Digit::columns(2, 8)], [Digit::columns(8, 1)]);
    wmma(input, operand, accumulator, 1024 / input.bytes())
}

fn wmma(input: DType, operand: Layout, accumulator: Layout, rate: u32) -> Atom {
    let layouts = [operand.clone(), operand, accumulator].map(Some);
    Atom::new(Family::Wmma, [16; 3], input, 32, layouts, rate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_shares_its_generations_atoms_and_a_stranger_has_none() {
        assert_eq!(Target::amd("gfx1151").unwrap().atoms, Target::named("gfx1100").unwrap().atoms);
        for (name, lanes) in [("gfx906", 64), ("gfx1030", 32), ("gfx1250", 32)] {
            let target = Target::amd(name).unwrap();
            assert_eq!((target.hardware.warp_size, target.atoms.len()), (lanes, 0), "{name}");
            assert!(!target.has(Capability::BufferStores) && !target.has(Capability::Dot4), "{name}");
        }
        for name in ["gfx803", "gfx", "gfx11-generic", "sm_80"] {
            assert_eq!(Target::amd(name), None);
        }
    }
}
