//! NVIDIA's architectures. Layouts follow the PTX ISA's sections on matrix fragments.

use warploom_core::DType::{self, BF16, E4M3, E5M2, F16, F64, I8, TF32, U8};

use super::{Atom, Capability, Digit, Family, Hardware, Isa, Layout, Target};

/// A typical card of an architecture.
struct Card {
    name: &'static str,
    model: &'static str,
    sm: u32,
    sm_count: u32,
    threads_per_sm: u32,
    shared_kib: u32,
    megahertz: u32,
    bandwidth: u32,
    l2_mib: u32,
    /// Multiply-adds by one SM in one cycle: f32, f64, and f16 by `mma.sync` with f32 accumulators.
    rates: [u32; 3],
}

#[rustfmt::skip]
const CARDS: [Card; 7] = [
    Card { name: "sm_75",  model: "T4",       sm: 75,  sm_count: 40,  threads_per_sm: 1024, shared_kib: 64,  megahertz: 1400, bandwidth: 320,  l2_mib: 4,   rates: [64, 2, 512] },
    Card { name: "sm_80",  model: "A100",     sm: 80,  sm_count: 108, threads_per_sm: 2048, shared_kib: 164, megahertz: 1410, bandwidth: 2039, l2_mib: 40,  rates: [64, 32, 1024] },
    Card { name: "sm_86",  model: "RTX 3090", sm: 86,  sm_count: 82,  threads_per_sm: 1536, shared_kib: 100, megahertz: 1700, bandwidth: 936,  l2_mib: 6,   rates: [128, 2, 256] },
    Card { name: "sm_89",  model: "RTX 4090", sm: 89,  sm_count: 128, threads_per_sm: 1536, shared_kib: 100, megahertz: 2520, bandwidth: 1008, l2_mib: 72,  rates: [128, 2, 256] },
    Card { name: "sm_90a", model: "H100",     sm: 90,  sm_count: 132, threads_per_sm: 2048, shared_kib: 228, megahertz: 1750, bandwidth: 3350, l2_mib: 50,  rates: [128, 64, 1280] },
    Card { name: "sm_100", model: "B200",     sm: 100, sm_count: 148, threads_per_sm: 2048, shared_kib: 228, megahertz: 1750, bandwidth: 8000, l2_mib: 126, rates: [128, 64, 1024] },
    Card { name: "sm_120", model: "RTX 5090", sm: 120, sm_count: 170, threads_per_sm: 1536, shared_kib: 100, megahertz: 2400, bandwidth: 1792, l2_mib: 96,  rates: [128, 2, 256] },
];

/// The first architecture with each capability that every later one keeps.
const SINCE: [(u32, Capability); 19] = [
    (75, Capability::F64),
    (75, Capability::F16Conversions),
    (75, Capability::Dot4),
    (75, Capability::Permute),
    (75, Capability::FastTanh),
    (75, Capability::Shuffles),
    (75, Capability::LoadMatrices),
    (75, Capability::NamedBarriers),
    (80, Capability::NarrowBf16),
    (80, Capability::NanExtremes),
    (80, Capability::PairArithmetic),
    (80, Capability::AsyncCopies),
    (89, Capability::NarrowFp8),
    (90, Capability::StoreMatrices),
    (90, Capability::Tma),
    (90, Capability::Mbarriers),
    (90, Capability::Clusters),
    (90, Capability::DependentLaunch),
    (90, Capability::Signals),
];

/// Each target's name, and that of its card.
pub(super) fn names() -> impl Iterator<Item = [&'static str; 2]> {
    CARDS.iter().map(|card| [card.name, card.model])
}

pub(super) fn named(name: &str) -> Option<Target> {
    let card = CARDS.iter().find(|card| card.name == name)?;
    let sm = card.sm;
    let mut capabilities: Vec<_> =
        SINCE.iter().filter(|(first, _)| sm >= *first).map(|entry| entry.1).collect();
    let mut atoms = mma_atoms(card);
    // For sm_120, ptxas turns a multicast into a call to the driver, whose stack takes 13 KB for each resident thread.
    capabilities.extend(matches!(sm, 90 | 100).then_some(Capability::Multicast));
    if sm == 90 {
        capabilities.extend([Capability::RegisterBudgets, Capability::AsyncMultiplies]);
        let alike = [F16, BF16, TF32, E4M3, E5M2, I8, U8].map(|input| (input, input));
        for (input, b_input) in alike.into_iter().chain([(E4M3, E5M2), (E5M2, E4M3)]) {
            // Integers skip every other width past 32.
            let widths = (8..=256).step_by(8).filter(|n| input.is_float() || *n <= 32 || n % 16 == 0);
            atoms.extend(widths.map(|n| Atom { b_input, ..wgmma(input, n) }));
        }
    }
    let hardware = Hardware {
        sm_count: card.sm_count,
        warp_size: 32,
        max_threads: 1024,
        max_cluster: if sm >= 90 { 8 } else { 1 },
        max_blocks: i32::MAX as u32,
        threads_per_sm: card.threads_per_sm,
        shared_per_block: (card.shared_kib - u32::from(sm >= 80)) << 10,
        shared_per_sm: card.shared_kib << 10,
        registers_per_thread: 255,
        register_overhead: 0,
        registers_per_sm: 65536,
        spill_free_registers: None,
        has_watchdog: false,
        megahertz: card.megahertz,
        bandwidth: card.bandwidth,
        l2_bytes: card.l2_mib << 20,
        f32_rate: card.rates[0],
        f64_rate: card.rates[1],
    };
    let capabilities = capabilities.into_iter().collect();
    Some(Target { name: name.into(), isa: Isa::Ptx { sm }, hardware, capabilities, atoms: atoms.into() })
}

fn mma_atoms(&Card { sm, rates: [_, f64_rate, half_rate], .. }: &Card) -> Vec<Atom> {
    let shapes: &[(DType, [u32; 3])] = match sm {
        75 => &[(F16, [16, 8, 8]), (I8, [8, 8, 16]), (U8, [8, 8, 16])],
        _ => &[
            (F16, [16, 8, 16]),
            (BF16, [16, 8, 16]),
            (TF32, [16, 8, 8]),
            (I8, [16, 8, 32]),
            (U8, [16, 8, 32]),
            (F64, if sm >= 90 { [16, 8, 8] } else { [8, 8, 4] }),
        ],
    };
    let rate = |input: DType| match input {
        F64 if f64_rate >= 32 => 2 * f64_rate,
        F64 => f64_rate,
        _ => 2 * half_rate / input.bytes(),
    };
    let atom = |&(input, [m, n, k]): &(DType, [u32; 3])| {
        let layouts = [operand(input, m, k), operand(input, n, k), accumulator(m, n)].map(Some);
        Atom::new(Family::Mma, [m, n, k], input, 32, layouts, rate(input))
    };
    shapes.iter().map(atom).collect()
}

/// Four warps, each holding 16 rows as `mma.sync` would. One instruction covers 32 bytes of K.
fn wgmma(input: DType, n: u32) -> Atom {
    let k = 32 / input.bytes();
    let warps = |layout: Layout| Some(layout.tiled([Digit::rows(4, 16)], []));
    let layouts = [warps(operand(input, 16, k)), None, warps(accumulator(16, n))];
    let atom = Atom::new(Family::Wgmma, [64, n, k], input, 128, layouts, 4096 / input.bytes());
    let aligned_bits = (input == DType::F16).then_some(25);
    Atom { is_asynchronous: true, reads_shared: true, aligned_bits, ..atom }
}

/// Four lanes share a row, each with a word's worth of K; further words go down 8 rows first, then along K.
fn operand(input: DType, rows: u32, k: u32) -> Layout {
    let run = (4 / input.bytes()).max(1);
    Layout::new(
        [Digit::columns(4, run), Digit::rows(8, 1)],
        [Digit::columns(run, 1), Digit::rows(rows / 8, 8), Digit::columns(k / (4 * run), 4 * run)],
    )
}

fn accumulator(m: u32, n: u32) -> Layout {
    Layout::new(
        [Digit::columns(4, 2), Digit::rows(8, 1)],
        [Digit::columns(2, 1), Digit::rows(m / 8, 8), Digit::columns(n / 8, 8)],
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Role;

    /// The row and the column of element `i` of a lane, written out shape by shape as the PTX ISA has them. B's are
    /// (n, k).
    fn by_the_isa(role: Role, [m, _, k]: [u32; 3], lane: u32, i: u32) -> [u32; 2] {
        let (group, member) = (lane >> 2, lane % 4);
        let lower = |is_lower: bool| group + if is_lower { 8 } else { 0 };
        match (role, m, k) {
            (Role::Accumulator, ..) => [lower(i >= 2), member * 2 + (i & 1)],
            (_, 8, 4) => [group, member],
            (_, 8, 16) => [group, member * 4 + i],
            (Role::A, _, 8) => [lower(i >= 2), member * 2 + (i & 1)],
            (Role::B, _, 8) => [group, member * 2 + i],
            (Role::A, _, 16) => {
                [lower(matches!(i, 2 | 3 | 6 | 7)), member * 2 + (i & 1) + if i >= 4 { 8 } else { 0 }]
            }
            (Role::B, _, 16) => [group, member * 2 + (i & 1) + if i >= 2 { 8 } else { 0 }],
            (Role::A, _, 32) => {
                [lower(matches!(i, 4..8 | 12..)), member * 4 + (i & 3) + if i >= 8 { 16 } else { 0 }]
            }
            (Role::B, _, 32) => [group, member * 4 + (i & 3) + if i >= 4 { 16 } else { 0 }],
            other => panic!("no formula for {other:?}"),
        }
    }

    #[test]
    fn every_fragment_lies_as_the_ptx_isa_says() {
        for atom in names().flat_map(|[name, _]| named(name).unwrap().atoms.to_vec()) {
            for role in [Role::A, Role::B, Role::Accumulator] {
                let Some(layout) = atom.layout(role) else { continue };
                for (thread, i) in
                    (0..atom.threads).flat_map(|t| (0..layout.slot_count()).map(move |i| (t, i)))
                {
                    let (warp, lane, is_wide) = (thread / 32, thread % 32, atom.input.bytes() >= 4);
                    let [row, column] = match role {
                        // wgmma repeats the accumulator of m16n8 along N.
                        Role::Accumulator => {
                            let [row, column] = by_the_isa(role, atom.shape, lane, i % 4);
                            [row, column + i / 4 * 8]
                        }
                        // m16n8k8 of tf32 or f64.
                        Role::A if is_wide && atom.shape[2] == 8 => {
                            [lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4]
                        }
                        Role::B if is_wide && atom.shape[2] == 8 => [lane / 4, lane % 4 + i * 4],
                        _ => by_the_isa(role, atom.shape, lane, i),
                    };
                    assert_eq!(
                        layout.at(thread, i),
                        [16 * warp + row, column],
                        "{atom} {role:?} {thread} {i}"
                    );
                }
            }
        }
    }
}
