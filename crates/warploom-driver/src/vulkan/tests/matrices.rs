//! Every cooperative matrix of the device, from each space and in each order.

use warploom_core::{Scalar, element};
use warploom_kernel::{Atom, Major, MmaOperand, Role, Value};

use super::*;

/// Each operand's rows lie this far apart, and each operand has this many bytes to itself.
const PITCH: u32 = 144;
const TILE: u32 = 32 * PITCH;

fn offset(atom: &Atom, role: Role, major: Major, [outer, inner]: [u32; 2]) -> usize {
    let (row, within) = if major == Major::Inner { (outer, inner) } else { (inner, outer) };
    (row * PITCH + within * atom.dtype(role).bytes()) as usize
}

fn coordinates(atom: &Atom, role: Role) -> impl Iterator<Item = [u32; 2]> + use<> {
    let [outer, inner] = atom.extent(role);
    (0..outer * inner).map(move |index| [index / inner, index % inner])
}

/// A small number that differs when the coordinates are exchanged. Bytes have their top bit set.
fn number(atom: &Atom, role: Role, [outer, inner]: [u32; 2]) -> f64 {
    f64::from((3 * outer + 7 * inner + role as u32) % 11) + if atom.input == DType::U8 { 200.0 } else { -6.0 }
}

fn copy<'k>(atom: &Atom, from: (Space, Value<'k>), to: (Space, Value<'k>), bytes: u32) {
    let k = from.1.builder();
    k.for_step(k.thread() * 16, bytes, 16 * atom.threads, |byte| {
        let words = k.load_words(from.0, from.1 + byte.to(from.1.ty()), 16, true);
        k.store_words(to.0, to.1 + byte.to(to.1.ty()), 16, &words, true);
    });
}

/// `a * b + c`, plus the product of a matrix of twos and one of threes.
fn kernel(device: &Vulkan, atom: &Atom, space: Space, major: Major) -> Launch {
    let k = Builder::new("fragments", &device.target, atom.threads);
    let (input, output, tile) = (k.pointer(Bound(0)), k.pointer(Bound(1)), k.shared("tiles", 3 * TILE, 16));
    copy(atom, (Space::ReadOnly, input), (Space::Shared, tile), 3 * TILE);
    k.barrier();
    let (from, to) = if space == Space::Shared { (tile, tile) } else { (input, output) };
    let [a, b, sum] = [Role::A, Role::B, Role::Accumulator].map(|role| {
        let fragment = k.fragment(atom, role);
        fragment.load(space, from + role as u32 * TILE, k.argument(PITCH), major);
        fragment
    });
    sum.accumulate(MmaOperand::Fragment(a), MmaOperand::Fragment(b));
    a.fill(2);
    b.fill(k.argument(3).to(Type::holding(atom.input)));
    sum.accumulate(MmaOperand::Fragment(a), MmaOperand::Fragment(b));
    k.barrier();
    sum.store(space, to, PITCH, major);
    if space == Space::Shared {
        k.barrier();
        copy(atom, (Space::Shared, tile), (Space::Global, output), TILE);
    }
    k.finish(1).unwrap()
}

fn check(device: &Vulkan, atom: &Atom, space: Space, major: Major) {
    let mut input = vec![0xFF; 3 * TILE as usize];
    for role in [Role::A, Role::B, Role::Accumulator] {
        for place in coordinates(atom, role) {
            let (dtype, start) =
                (atom.dtype(role), role as usize * TILE as usize + offset(atom, role, major, place));
            element::write(
                dtype,
                Scalar::Float(number(atom, role, place)),
                &mut input[start..][..dtype.bytes() as usize],
            );
        }
    }
    let output = run(device, vec![kernel(device, atom, space, major)], &input, TILE as usize);
    for [m, n] in coordinates(atom, Role::Accumulator) {
        let product = |k| number(atom, Role::A, [m, k]) * number(atom, Role::B, [n, k]) + 6.0;
        let want = (0..atom.shape[2]).map(product).sum::<f64>() + number(atom, Role::Accumulator, [m, n]);
        let got = element::read_f64(
            atom.dtype(Role::Accumulator),
            &output[offset(atom, Role::Accumulator, major, [m, n])..][..4],
        );
        assert_eq!(got, want, "{atom} at {m}, {n} in {space:?}, {major:?}, {:?}", device.target.isa);
    }
}

#[test]
#[ignore = "needs a Vulkan device with cooperative matrices"]
fn fragments_load_fill_multiply_and_store() {
    let [device, plain] = &*DEVICES;
    assert!(!device.target.atoms.is_empty());
    for atom in device.target.atoms.iter() {
        for major in [Major::Inner, Major::Outer] {
            check(device, atom, Space::Global, major);
            check(device, atom, Space::Shared, major);
            check(plain, atom, Space::Shared, major);
        }
    }
}
