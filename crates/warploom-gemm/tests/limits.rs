//! Devices at the edges of what drivers report, and products too large to simulate but for their last tiles.

use warploom_core::DType::{self, BF16, F16, F32};
use warploom_core::{Problem, element};
use warploom_kernel::sim::{self, Memory, Setup};
use warploom_kernel::{Atom, Target};

/// A product's three matrices in simulated memory, which holds only the pages that are touched.
struct Bench {
    problem: Problem,
    memory: Memory,
    buffers: [u64; 3],
}

impl Bench {
    /// The factors are zeros, and the output is NaN.
    fn new(problem: Problem) -> Self {
        let (mut memory, Problem { m, n, k, .. }) = (Memory::default(), &problem);
        let buffers =
            [(problem.a.data(), [m, k]), (&problem.b.data().transposed(), [k, n]), (&problem.output, [m, n])]
                .map(|(matrix, size)| {
                    let elements =
                        problem.batch_count() * ((size[0] - 1) * matrix.strides[0] as u64 + size[1]);
                    memory.allocate(elements * u64::from(matrix.dtype.bytes())).unwrap()
                });
        buffers[..2].iter().for_each(|&factor| memory.clear(factor));
        Self { problem, memory, buffers }
    }

    /// Sets elements of A (0) or B (1), from an offset on.
    fn write(&mut self, factor: usize, first: u64, values: impl IntoIterator<Item = u64>) {
        let (dtype, size) = (self.problem.compute, self.problem.compute.bytes() as usize);
        let bytes = values.into_iter().flat_map(|value| {
            let mut bytes = [0; 8];
            element::write_f64(dtype, value as f64, &mut bytes[..size]);
            bytes.into_iter().take(size)
        });
        self.memory.write(self.buffers[factor] + first * size as u64, &bytes.collect::<Vec<_>>()).unwrap();
    }

    fn read(&mut self, first: u64, count: u64) -> Vec<f64> {
        let (dtype, size) = (self.problem.output.dtype, u64::from(self.problem.output.dtype.bytes()));
        let mut bytes = vec![0; (count * size) as usize];
        self.memory.read(self.buffers[2] + first * size, &mut bytes).unwrap();
        bytes.chunks(size as usize).map(|bytes| element::read_f64(dtype, bytes)).collect()
    }

    /// Runs up to `last` of the last blocks. The checker fails two writes of one element, and any stray access.
    fn run(&mut self, target: &Target, fixed: &str, last: u32) {
        let plan = warploom_gemm::plan(&self.problem, target, &fixed.parse().unwrap()).unwrap();
        let program = warploom_gemm::build(&self.problem, target, &plan).unwrap();
        let blocks = program.launches.last().unwrap().blocks;
        let setup = Setup { blocks: blocks.saturating_sub(last)..blocks, ..Setup::new(&self.buffers, &[]) };
        let outcome = sim::run(&program, target, &mut self.memory, &setup).unwrap().into_result();
        outcome.unwrap_or_else(|fault| panic!("{} under {plan}: {fault}", target.name));
    }

    /// Some of these elements of the output are written, and all that are hold `want`.
    #[track_caller]
    fn expect_written(&mut self, first: u64, count: u64, want: f64) {
        let mut written = self.read(first, count);
        written.retain(|value| !value.is_nan());
        written.dedup();
        assert_eq!(written, [want]);
    }
}

/// One block takes one tile, so that the last blocks take the last tiles.
const TILE_BY_TILE: &str = "persistent=no,split=1,repack=no,swap=no";

fn targets() -> [Target; 6] {
    ["sm_90a", "sm_80", "sm_75", "gfx942", "gfx1201", "vulkan"].map(|name| Target::named(name).unwrap())
}

fn ones(count: u64) -> impl Iterator<Item = u64> {
    (0..count).map(|_| 1)
}

#[test]
fn each_element_has_one_owner_in_subgroups_of_4_to_128() {
    let [m, n, k] = [37, 40, 24];
    let (a, b) = (|index: u64| index % 5, |index: u64| index % 7);
    let sum = |index: u64| (0..k).map(|at| a(index / n * k + at) * b(at * n + index % n)).sum::<u64>() as f64;
    for lanes in [4, 8, 16, 32, 64, 128] {
        let mut target = Target::named("vulkan").unwrap();
        target.hardware.warp_size = lanes;
        target.atoms = [Atom::cooperative(F16, [16; 3], lanes, 256)].into();
        let plans: [(DType, &str); 5] = [
            (F32, ""),
            (F32, "threads=single"),
            (F32, "threads=block,store=staged"),
            (F16, ""),
            (F16, "atom=coopmat"),
        ];
        for (dtype, fixed) in plans {
            let mut bench = Bench::new(Problem::dense(dtype, &[], [m, n, k]));
            bench.write(0, 0, (0..m * k).map(a));
            bench.write(1, 0, (0..k * n).map(b));
            bench.run(&target, fixed, u32::MAX);
            assert_eq!(bench.read(0, m * n), Vec::from_iter((0..m * n).map(sum)), "{lanes} lanes, {fixed}");
        }
    }
}

#[test]
fn the_default_tile_fits_in_16_or_32_kib_of_shared_memory() {
    for (kibibytes, dtype) in [(16, F32), (16, F16), (32, F32), (32, F16)] {
        let mut target = Target::named("vulkan").unwrap();
        (target.hardware.shared_per_block, target.hardware.shared_per_sm) =
            (kibibytes << 10, kibibytes << 10);
        let mut bench = Bench::new(Problem::dense(dtype, &[], [512; 3]));
        (0..2).for_each(|factor| bench.write(factor, 0, ones(512 * 512)));
        bench.run(&target, "split=1", 1);
        bench.expect_written(0, 512 * 512, 512.0);
    }
}

#[test]
fn an_output_offset_past_32_bits_does_not_wrap() {
    let [m, n, k] = [32776, 131_072, 16];
    for target in targets() {
        let mut bench = Bench::new(Problem::dense(BF16, &[], [m, n, k]));
        bench.write(0, (m - 8) * k, (0..8 * k).map(|index| 1 + (m - 8 + index / k) % 7));
        // The last tile is at one end of the last rows.
        for first in (0..k).flat_map(|row| [row * n, (row + 1) * n - 512]) {
            bench.write(1, first, ones(512));
        }
        bench.run(&target, &format!("{TILE_BY_TILE},multicast=1x1"), 1);
        for row in [m - 8, m - 1] {
            bench.expect_written(row * n, n, (16 * (1 + row % 7)) as f64);
        }
    }
}

#[test]
fn a_row_stride_past_32_bits_does_not_wrap() {
    for (target, pitch) in targets().iter().flat_map(|target| [31, 32].map(|bits| (target, (1 << bits) + 64)))
    {
        let mut problem = Problem::dense(BF16, &[], [2, 8, 64]);
        problem.a.data_mut().strides[0] = pitch as i64;
        let mut bench = Bench::new(problem);
        (0..2).for_each(|row| bench.write(0, row * pitch, [row + 1; 64]));
        bench.write(1, 0, ones(64 * 8));
        bench.run(target, "", u32::MAX);
        assert_eq!(bench.read(0, 16), [[64.0; 8], [128.0; 8]].concat());
    }
}

#[test]
fn no_grid_dimension_overflows() {
    for target in targets() {
        for batch in [65535, 65536, 65537] {
            let mut bench = Bench::new(Problem::dense(F16, &[batch], [2, 8, 8]));
            bench.write(0, (batch - 1) * 16, ones(16));
            bench.write(1, (batch - 1) * 64, ones(64));
            bench.run(&target, TILE_BY_TILE, 1);
            assert_eq!(bench.read((batch - 1) * 16, 16), [8.0; 16]);
        }
        let n = 9_530_399;
        let mut bench = Bench::new(Problem::dense(F32, &[], [4, n, 4]));
        bench.write(0, 0, ones(16));
        (1..=4).for_each(|row| bench.write(1, row * n - 3, ones(3)));
        bench.run(&target, TILE_BY_TILE, 1);
        assert_eq!(bench.read(4 * n - 3, 3), [4.0; 3]);
    }
}

#[test]
fn an_f64_atom_of_16_rows_is_refused_fewer_registers_than_ptxas_asks() {
    let (problem, target) = (Problem::dense(DType::F64, &[], [128; 3]), Target::named("sm_90a").unwrap());
    let is_legal = |blocks: u32| {
        let fixed =
            format!("atom=mma,tile=32x32x8,warps=2x2x1,shape=16x8x8,loader=sync,loaders=1+2,blocks={blocks}");
        warploom_gemm::plan(&problem, &target, &fixed.parse().unwrap()).is_ok()
    };
    assert_eq!([4, 5].map(is_legal), [true, false]);
}
