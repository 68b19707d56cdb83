//! Atoms of every family, against a product on the host.

use warploom_core::element;
use warploom_kernel::{Atom, Descriptor, Family, Fragment, Major, MmaOperand, Role, SharedLayout, Swizzle};

use super::*;

/// Small, asymmetric, and exact in every type.
fn entry(role: Role, row: u32, k: u32) -> u32 {
    (row * (3 + 2 * role as u32) + k * k + row / 7) % 8
}

/// Where B starts in the input.
const B_OFFSET: u32 = 8192;

/// Gives a case the factors as its input, each element at the byte that `place` says, and checks its product.
#[track_caller]
fn check(mut case: Case, atom: &Atom, place: impl Fn(Role, u32, u32) -> u32) -> Case {
    let [m, n, depth] = atom.shape;
    for (role, rows, start) in [(Role::A, m, 0), (Role::B, n, B_OFFSET)] {
        for (row, k) in (0..rows).flat_map(|row| (0..depth).map(move |k| (row, k))) {
            let bytes =
                &mut case.input[(start + place(role, row, k)) as usize..][..atom.input.bytes() as usize];
            element::write_f64(atom.input, entry(role, row, k).into(), bytes);
        }
    }
    case.output_words = (m * n) as usize;
    for (index, bits) in (0..).zip(case.output()) {
        let want: u32 = (0..depth).map(|k| entry(Role::A, index / n, k) * entry(Role::B, index % n, k)).sum();
        let got = if atom.input.is_float() { f32::from_bits(bits) as u32 } else { bits };
        assert_eq!(got, want + 1, "{atom}, element {index}");
    }
    case
}

fn store_sum<'k>(k: &'k Builder, atom: &Atom, sum: Fragment<'k>) {
    let layout = atom.layout(Role::Accumulator).unwrap();
    let [row, column] = layout.origin(k.thread());
    for slot in 0..layout.slot_count() {
        let [down, across] = layout.offset(slot);
        let (dtype, index) =
            (if atom.input.is_float() { DType::F32 } else { DType::I32 }, (row + down) * atom.shape[1]);
        k.store(
            Space::Global,
            dtype,
            word(1, index + column + across),
            sum.get(slot).to(Type::holding(dtype)),
            true,
        );
    }
}

/// A thread's words of a factor that lies row by row in the input.
fn words<'k>(k: &'k Builder, atom: &Atom, role: Role) -> Vec<Value<'k>> {
    let (layout, width) = (atom.layout(role).unwrap(), atom.input.bytes());
    let [row, column] = layout.origin(k.thread());
    let load = |slot| {
        let [down, across] = layout.offset(slot);
        let byte = ((row + down) * atom.shape[2] + column + across) * width + B_OFFSET * role as u32;
        k.load_words(Space::ReadOnly, word(0, byte / 4), width.max(4), true)
    };
    (0..layout.slot_count()).step_by((4 / width).max(1) as usize).flat_map(load).collect()
}

fn row_by_row(atom: &Atom) -> impl Fn(Role, u32, u32) -> u32 {
    |_, row, k| (row * atom.shape[2] + k) * atom.input.bytes()
}

/// Copies the whole input to shared memory.
fn stage(k: &Builder, threads: u32) -> Value<'_> {
    let tile = k.shared("tile", 2 * B_OFFSET, 1024);
    k.for_step(k.thread(), B_OFFSET / 2, threads, |index| {
        poke(tile + index * 4, k.load(Space::ReadOnly, DType::U32, word(0, index), true));
    });
    tile
}

#[test]
fn every_atom_that_reads_registers_multiplies() {
    for target in Target::names().map(|name| Target::named(name).unwrap()) {
        for atom in target.atoms.iter().filter(|atom| atom.layout(Role::B).is_some()) {
            let case = Case::on(target.clone(), 1, atom.threads, |k| {
                let sum = k.fragment(atom, Role::Accumulator);
                let [a, b] = [Role::A, Role::B].map(|role| words(k, atom, role));
                sum.fill(1);
                sum.accumulate(MmaOperand::Words(&a), MmaOperand::Words(&b));
                store_sum(k, atom, sum);
            });
            check(case, atom, row_by_row(atom));
        }
    }
}

#[test]
fn matrix_loads_give_the_layouts_that_mma_takes() {
    let target = Target::named("sm_80").unwrap();
    let atom = &target.atoms[0];
    let case = Case::on(target.clone(), 1, 32, |k| {
        let (tile, lane, sum) = (stage(k, 32), k.lane(), k.fragment(atom, Role::Accumulator));
        k.barrier();
        let a = k.load_matrices(tile + lane % 16 * 32 + lane / 16 * 16, 4, false);
        let b = k.load_matrices(tile + B_OFFSET + lane % 16 * 16, 2, true);
        sum.fill(1);
        sum.accumulate(MmaOperand::Words(&a), MmaOperand::Words(&b));
        store_sum(k, atom, sum);
    });
    check(case, atom, |role, row, k| 2 * if role == Role::A { 16 * row + k } else { 8 * k + row });
}

#[test]
fn a_matrix_store_undoes_a_matrix_load() {
    for transposed in [false, true] {
        let case = Case::new("sm_90a", 1, 32, |k| {
            let tile = stage(k, 32);
            k.barrier();
            let words = k.load_matrices(tile + 512 + k.lane() * 16, 4, transposed);
            k.store_matrices(tile + k.lane() * 16, &words, transposed);
            k.barrier();
            give(32, peek(tile + k.lane() * 12));
        });
        assert_eq!(case.output(), (0..32).map(|lane| 128 + 3 * lane).collect::<Vec<_>>());
    }
}

/// One multiply of operands that lie in shared memory in `layout`, onto accumulators of 1.
fn one_wgmma(target: &Target, atom: &Atom, layout: &SharedLayout, major: Major) -> Case {
    Case::on(target.clone(), 1, 128, |k| {
        let (tile, sum) = (stage(k, 128), k.fragment(atom, Role::Accumulator));
        let [a, b] =
            [0, B_OFFSET].map(|start| MmaOperand::Shared(Descriptor::new(tile + start, layout, major)));
        k.fence_proxy();
        k.barrier();
        sum.fill(1);
        k.fence_multiplies();
        sum.accumulate(a, b);
        k.commit_multiplies();
        k.wait_multiplies(0);
        store_sum(k, atom, sum);
    })
}

#[test]
fn wgmma_reads_both_majors_in_every_swizzle() {
    let target = Target::named("sm_90a").unwrap();
    let wanted = |atom: &&Atom| (atom.family, atom.input, atom.shape[1]) == (Family::Wgmma, DType::BF16, 64);
    let atom = target.atoms.iter().find(wanted).unwrap();
    for swizzle in [Swizzle::Bytes32, Swizzle::Bytes64, Swizzle::Bytes128] {
        for major in [Major::Inner, Major::Outer] {
            let layout = match major {
                Major::Inner => SharedLayout::swizzled(64, swizzle.bytes(), swizzle),
                Major::Outer => SharedLayout::swizzled(16, 128, swizzle),
            };
            let case = one_wgmma(&target, atom, &layout, major);
            let place = |_, row, k| {
                if major == Major::Inner { layout.offset(row, 2 * k) } else { layout.offset(k, 2 * row) }
            };
            let faults: Vec<_> =
                check(case, atom, place).mutants().into_iter().map(|mutant| mutant.1).collect();
            assert_eq!(
                faults,
                [Fault::MissingFence, Fault::Race, Fault::MissingFence, Fault::InFlight].map(Some)
            );
        }
    }
}

#[test]
fn an_f16_wgmma_truncates_each_product_and_the_sum() {
    let target = Target::named("sm_90a").unwrap();
    let wanted = |atom: &&Atom| (atom.family, atom.input, atom.shape[1]) == (Family::Wgmma, DType::F16, 8);
    let atom = target.atoms.iter().find(wanted).unwrap();
    let layout = SharedLayout::swizzled(64, 32, Swizzle::Bytes32);
    let mut case = one_wgmma(&target, atom, &layout, Major::Inner);
    // Each row of A has one value 15 times. B's first column is all 2⁻¹³, and the accumulator starts at 1.
    let unit = 2_f64.powi(-13);
    let rows = [(0, unit), (1, 2.0 * unit), (2, -2.0 * unit), (3, f64::INFINITY)];
    case.input.fill(0);
    for (start, (row, value)) in rows.map(|row| (0, row)).into_iter().chain([(B_OFFSET, (0, unit))]) {
        for k in 0..15 {
            let bytes = &mut case.input[(start + layout.offset(row, 2 * k)) as usize..][..2];
            element::write_f64(DType::F16, value, bytes);
        }
    }
    case.output_words = 64 * 8;
    let sums: Vec<_> = case.output().into_iter().step_by(8).take(4).map(f32::from_bits).collect();
    // The exact sums lie 1.875, 3.75 and -3.75 epsilons from 1.
    assert_eq!(sums, [1.0, 1.0 + 3.0 * f32::EPSILON, 1.0 - 4.0 * f32::EPSILON, f32::INFINITY]);
}

#[test]
fn cooperative_matrices_multiply_and_refuse_what_is_undefined() {
    let target = Target::named("vulkan").unwrap();
    for atom in target.atoms.iter() {
        let build = |shift: u32, per_lane: u32, pitch: u32| {
            Case::on(target.clone(), 1, 32, |k| {
                let [a, b, sum] = [Role::A, Role::B, Role::Accumulator].map(|role| k.fragment(atom, role));
                a.load(Space::Global, word(0, k.lane() * per_lane + shift), pitch, Major::Inner);
                b.load(Space::Global, word(0, k.argument(B_OFFSET / 4)), 32, Major::Outer);
                sum.fill(1);
                sum.accumulate(MmaOperand::Fragment(a), MmaOperand::Fragment(b));
                sum.store(Space::Global, k.pointer(Buffer::Bound(1)), 64, Major::Inner);
            })
        };
        let width = atom.input.bytes();
        check(build(0, 0, 32), atom, |role, row, k| {
            if role == Role::A { 32 * row + width * k } else { 32 * k + width * row }
        });
        build(2, 0, 32).finding(Fault::Misaligned);
        build(0, 0, 40).finding(Fault::Misaligned);
        build(0, 4, 32).finding(Fault::Divergence);
    }
}
