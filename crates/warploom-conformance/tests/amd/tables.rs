//! The atoms' layouts against the output of AMD's matrix instruction calculator.

use warploom::DType::{self, BF16, F16, F32, I8};
use warploom_kernel::{Role, Target};

use crate::folder;

const CDNA: &[&str] = &["gfx90a", "gfx942", "gfx950"];

/// A table's name, and the targets, shape and types of the atoms that it describes.
type Table = (&'static str, &'static [&'static str], [u32; 3], &'static [DType]);

const TABLES: [Table; 8] = [
    ("cdna3_v_mfma_f32_16x16x16_f16", CDNA, [16, 16, 16], &[F16, BF16]),
    ("cdna3_v_mfma_f32_32x32x8_f16", CDNA, [32, 32, 8], &[F16, BF16]),
    ("cdna3_v_mfma_f32_4x4x4_16b_f16", CDNA, [4, 64, 4], &[F16, BF16]),
    ("cdna3_v_mfma_f32_16x16x4_f32", CDNA, [16, 16, 4], &[F32]),
    ("cdna3_v_mfma_f32_32x32x2_f32", CDNA, [32, 32, 2], &[F32]),
    ("cdna3_v_mfma_i32_16x16x32_i8", &["gfx942", "gfx950"], [16, 16, 32], &[I8]),
    ("rdna3_v_wmma_f32_16x16x16_f16", &["gfx1100"], [16, 16, 16], &[F16, BF16]),
    ("rdna4_v_wmma_f32_16x16x16_f16", &["gfx1201"], [16, 16, 16], &[F16, BF16]),
];

/// The operand of the atom that is one of the instruction's matrices, and where an element lies in it.
fn place(table: &str, matrix: &str, [block, row, column]: [u32; 3]) -> (Role, [u32; 2]) {
    match (table.starts_with("rdna3"), matrix) {
        (true, "A") => (Role::A, [row, column]),
        (true, "B") => (Role::B, [column, row]),
        (true, _) => (Role::Accumulator, [row, column]),
        // The instruction computes the transpose. Its blocks of 4, if it has several, lie along N and share A.
        (false, "A") => (Role::B, [4 * block + row, column]),
        (false, "B") => (Role::A, [column, row]),
        (false, _) => (Role::Accumulator, [column, 4 * block + row]),
    }
}

#[test]
#[ignore = "needs AMD's lane tables"]
fn every_lane_map_equals_its_table() {
    let files = folder("AMD_LAYOUTS").read_dir().unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(files.filter(|path| path.extension().is_some_and(|it| it == "csv")).count(), TABLES.len());

    for (table, targets, shape, inputs) in TABLES {
        let text = std::fs::read_to_string(folder("AMD_LAYOUTS").join(format!("{table}.csv"))).unwrap();
        for (name, input) in targets.iter().flat_map(|name| inputs.iter().map(move |&input| (name, input))) {
            let target = Target::named(name).unwrap();
            let atom = target.atoms.iter().find(|atom| (atom.shape, atom.input) == (shape, input)).unwrap();
            let mut seen = [0; 3];
            for line in text.lines().skip(1) {
                let fields: Vec<_> = line.split(',').collect();
                let [lane, slot, block, row, column] = [2, 3, 4, 5, 6].map(|at| fields[at].parse().unwrap());
                let (role, coordinates) = place(table, fields[1], [block, row, column]);
                assert_eq!(atom.layout(role).unwrap().at(lane, slot), coordinates, "{name} {atom}: {line}");
                seen[role as usize] += 1;
            }
            let held =
                atom.layouts.each_ref().map(|layout| atom.threads * layout.as_ref().unwrap().slot_count());
            assert_eq!(seen, held, "{name} {atom}");
        }
    }
}
