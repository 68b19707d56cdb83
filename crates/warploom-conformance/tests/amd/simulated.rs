//! Products in the simulator, which needs no toolchain.

use warploom::DType::{BF16, F16, F32, F64, I8};
use warploom_driver::simulate;
use warploom_kernel::sim::{self, Memory, Setup, Traffic};
use warploom_kernel::{Buffer, Builder, Program, Space, Target, Type};

use crate::product::{Product, STORES};
use crate::{NAMED, kernels};

fn targets() -> impl Iterator<Item = Target> {
    NAMED.iter().map(|name| Target::named(name).unwrap())
}

#[test]
fn every_atom_is_exact_with_every_epilogue() {
    let mut seeds = 0..;
    for backend in NAMED.iter().map(|name| simulate(name).unwrap()) {
        for atom in backend.target().atoms.iter() {
            for (store, seed) in STORES.repeat(2).into_iter().zip(&mut seeds) {
                Product::ragged(atom, store, seed).check(&*backend);
            }
        }
    }
}

#[test]
fn tensors_may_reach_past_the_range_of_a_buffer_resource() {
    for backend in NAMED.iter().map(|name| simulate(name).unwrap()) {
        Product::far().iter().for_each(|product| product.check(&*backend));
    }
}

#[test]
fn stores_are_masked_without_a_branch() {
    for (target, store) in targets().flat_map(|target| STORES.map(|store| (target.clone(), store))) {
        // Whole vectors, cut ones, none at all, and rows that run backwards.
        for (n, pitch) in [(104, 104), (99, 104), (99, 99), (104, -104)] {
            let mut product = Product::dense(F16, [100, n, 64], store);
            product.problem.output.strides[0] = pitch;
            let text = product.text(&target);
            let (_, epilogue) = text.split_once("call void @llvm.amdgcn.raw.buffer.store").unwrap();
            assert!(!epilogue.contains("br i1"), "{} {product:?}", target.name);
            let is_plain = |line: &&str| line.contains(" store ") && line.contains("addrspace(1)");
            assert_eq!(text.lines().find(is_plain), None, "{} {product:?}", target.name);
        }
    }
}

#[test]
fn a_staging_tile_of_its_own_saves_one_barrier() {
    for target in targets() {
        let [aliased, apart] = [STORES[1], STORES[2]].map(|store| {
            let product =
                Product::dense(F16, [64; 3], &format!("tile=64x64x64,warps=2x2x1,stages=2,{store}"));
            product.text(&target).matches("call void @llvm.amdgcn.s.barrier").count()
        });
        assert_eq!(aliased, apart + 1, "{}", target.name);
    }
}

/// The accesses of a program's first block that have bank conflicts.
fn conflicts(program: &Program, target: &Target) -> Vec<Traffic> {
    let mut memory = Memory::default();
    let buffers = [0; 3].map(|_| memory.allocate_from(&[0; 1 << 15]).unwrap());
    let setup = Setup { blocks: 0..1, counts_traffic: true, ..Setup::new(&buffers, &[]) };
    let traffic = sim::run(program, target, &mut memory, &setup).unwrap().into_result().unwrap().traffic;
    assert!(traffic.iter().any(|line| line.shared_requests > 0));
    traffic.into_iter().filter(|line| line.bank_conflicts > 0).collect()
}

#[test]
fn cdna_serves_wide_reads_in_its_own_groups_of_lanes() {
    for (name, want) in [("gfx942", 8), ("gfx950", 4), ("gfx1100", 0)] {
        let target = Target::named(name).unwrap();
        let k = Builder::new("banks", &target, 64);
        // Any 8 lanes in a row have all the banks, but lanes 20 to 23 have those of lanes 0 to 3.
        let place = k.shared("tile", 1024, 16) + (k.thread() ^ (k.thread() / 16 % 2 * 4)) * 16;
        k.store_words(Space::Shared, place, 16, &[k.thread(); 4], true);
        let words = k.load_words(Space::Shared, place, 16, true);
        k.store_words(
            Space::Global,
            k.pointer(Buffer::Bound(0)) + (k.thread() * 16).to(Type::I64),
            16,
            &words,
            true,
        );
        let found = conflicts(&kernels::program(k.finish(1).unwrap()), &target);
        assert_eq!(found.iter().map(|line| line.bank_conflicts).sum::<u64>(), want, "{name}");
    }
}

#[test]
fn default_plans_have_two_stages_without_bank_conflicts() {
    let sizes = [[4096; 3], [512, 768, 1024], [16, 4096, 4096], [64, 64, 32]];
    let layouts = [[true, true], [true, false], [false, false]];
    for (target, dtype) in targets().flat_map(|it| [F16, BF16, F32, F64, I8].map(|dtype| (it.clone(), dtype)))
    {
        for (size, along_k) in sizes.into_iter().flat_map(|size| layouts.map(|along_k| (size, along_k))) {
            let plan = Product::dense(dtype, size, "").along_k(along_k).plan(&target).to_string();
            let name = format!("{} {dtype} {size:?} {along_k:?} {plan}", target.name);
            assert!(plan.contains("stages=2"), "{name}");

            // The same main loop on a small problem, with no staging tile to count.
            let is_kept =
                |choice: &&str| !["store", "alias", "split"].iter().any(|key| choice.starts_with(key));
            let choices = Vec::from_iter(plan.split(',').filter(is_kept).chain(["store=direct,split=1"]));
            let small = Product::dense(dtype, [64; 3], &choices.join(",")).along_k(along_k);
            assert_eq!(conflicts(&small.program(&target), &target), [], "{name}");
        }
    }
}
