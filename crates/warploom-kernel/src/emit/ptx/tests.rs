//! The forms that ptxas needs to see, and every operation through ptxas itself.

use std::process::Command;

use warploom_core::DType;

use crate::{
    Atom, Barrier, Buffer, Builder, Capability, Descriptor, Eviction, Major, MmaOperand, Precision, Role,
    SharedLayout, Space, Swizzle, Target, TensorMap, Type, Value,
};

const NUMBERS: [Type; 6] = [Type::I32, Type::U32, Type::I64, Type::U64, Type::F32, Type::F64];

fn ptx(target: &Target, build: impl FnOnce(&Builder)) -> String {
    let k = Builder::new("test", target, 128);
    build(&k);
    String::from_utf8(crate::emit::emit(&k.finish(2).unwrap().kernel, target).unwrap()).unwrap()
}

fn hopper(build: impl FnOnce(&Builder)) -> String {
    ptx(&Target::named("sm_90a").unwrap(), build)
}

/// Uses a value, so that it is not dropped.
fn keep(value: Value<'_>) {
    let k = value.builder();
    let words = if value.ty() == Type::Bool { vec![value.to(Type::U32)] } else { value.to_words() };
    k.store_words(Space::Shared, k.shared_at("sink", 0, 8), 4 * words.len() as u32, &words, true);
}

fn arithmetic(k: &Builder) {
    for ty in NUMBERS {
        let (a, c) = (k.scalar(0, ty), k.constant(ty, 7));
        for b in [k.thread().to(ty), c] {
            [a + b, b - a, a * b, a / b, -a, a.min(b), a.max(b), a.mul_add(b, c)].into_iter().for_each(keep);
            [a.eq(b), a.ne(b), a.gt(b), a.le(b), a.lt(b).select(b, a)].into_iter().for_each(keep);
            if ty.is_integer() {
                [a % b, a & b, a | b, a ^ b, !a, b << k.lane(), b >> k.lane(), a >> 3]
                    .into_iter()
                    .for_each(keep);
            }
        }
        let converts = |to: &Type| ty.is_integer() || to.is_float() || to.bits() == 32;
        NUMBERS.into_iter().filter(converts).for_each(|to| keep(a.to(to)));
        if ty.is_float() {
            [a.abs(), a.sqrt(), a.recip(), a.exp(), a.ln(), a.tanh(Precision::Coarse)]
                .into_iter()
                .for_each(keep);
        }
    }
    let (word, p, q) = (k.argument(0), k.warp().lt(2), k.block().lt(k.blocks() - 1));
    [p & q, p | q, p ^ true, !p, p.select(q, false)].into_iter().for_each(keep);
    [word.add_dot4(word, k.lane()), word.to(Type::I32).add_dot4(word, word)].into_iter().for_each(keep);
    [word.funnel_shift(k.thread(), k.lane()), k.shuffle(word, 3), k.shuffle(word, word)]
        .into_iter()
        .for_each(keep);
    for dtype in [DType::F16, DType::BF16, DType::E4M3] {
        k.unpack(dtype, &[word], 2).into_iter().for_each(keep);
        keep(k.pack(dtype, &[word.to(Type::F32), k.constant(Type::F32, 0.5)])[0]);
    }
}

fn control(k: &Builder) {
    let sum = k.variable(Type::U32, 0);
    let seen = k.variable(Type::Bool, false);
    k.for_step(k.lane(), k.argument(9), 3, |index| {
        k.if_else(index.lt(5), || sum.set(sum.get() + index), || seen.set(true));
        k.while_loop(|| sum.get().gt(k.argument(100)), || sum.set(sum.get() / 3));
    });
    k.when(seen.get(), || keep(sum.get()));
    k.warp_barrier();
    k.named_arrive(1, 64);
    k.named_barrier(k.warp() + 2, 32);
    k.barrier();
}

fn memory(k: &Builder) {
    let (global, shared) = (k.pointer(Buffer::Bound(0)), k.shared("tile", 4096, 1024) + k.thread() * 16);
    let has = |capability| k.target().has(capability);
    let mut places = vec![(Space::ReadOnly, global - 64), (Space::Global, global), (Space::Shared, shared)];
    if has(Capability::Clusters) {
        k.set_cluster(2);
        places.push((Space::Cluster, k.in_block(shared + 16, 1)));
    }
    for bytes in [1, 2, 4, 8, 16] {
        for (&(from, source), &(to, destination)) in places.iter().zip(places[1..].iter().cycle()) {
            k.store_words(to, destination, bytes, &k.load_words(from, source, bytes, k.lane().lt(9)), true);
            k.store_words(to, destination, bytes, &k.load_words(from, source, bytes, true), k.lane().lt(3));
        }
        if has(Capability::AsyncCopies) && bytes >= 4 {
            k.copy_async(shared, global, bytes, bytes);
            k.when(k.lane().lt(7), || k.copy_async(shared + 32, global + 64, bytes, k.lane() % 4));
            k.commit_copies();
            k.wait_copies(1);
        }
    }
    keep(k.atomic_add(Space::Global, global, 1) + k.atomic_add(Space::Shared, shared, k.lane()));
    for (count, transposed) in [(1, false), (2, true), (4, false), (4, true)] {
        let words = k.load_matrices(shared + 128, count, transposed);
        words.iter().copied().for_each(keep);
        if has(Capability::StoreMatrices) {
            k.store_matrices(shared, &words, transposed);
        }
    }
}

fn tensor_copies(k: &Builder) {
    let (tile, barrier) = (k.shared("tile", 1024, 1024), Barrier::at(k.shared("barrier", 8, 8)));
    k.set_cluster(2);
    k.when(k.elect(), || barrier.init(3));
    k.fence_barrier_init();
    k.cluster_arrive_relaxed();
    k.cluster_wait();
    k.launch_dependents();
    k.wait_for_previous();
    for (axes, eviction) in [(1, Eviction::Normal), (2, Eviction::First), (5, Eviction::Last)] {
        let map = TensorMap {
            base: Buffer::Bound(0).into(),
            element_bytes: 4,
            sizes: vec![4; axes],
            strides: vec![16; axes - 1],
            box_sizes: vec![4; axes],
            swizzle: Swizzle::None,
        };
        let (map, mut coordinates) = (
            k.tensor_map(map).evicting(k.cache_policy(eviction, "eviction")),
            vec![k.constant(Type::U32, 0); axes],
        );
        coordinates[0] = k.block();
        k.sleep_until(k.clock() + 100);
        k.when(k.elect(), || {
            map.prefetch();
            barrier.arrive_expecting(1024);
            map.load(&coordinates, tile, barrier, None);
            if k.target().has(Capability::Multicast) {
                map.load(&coordinates, tile, barrier, Some(k.constant(Type::U32, 3)));
            }
            barrier.wait(k.block() % 2);
            k.fence_proxy();
            map.store(&coordinates, tile);
            k.commit_stores();
            k.wait_stores(0);
        });
    }
    barrier.arrive();
    barrier.in_block(k.lane() % 2).arrive();
    [1, 2, 4]
        .into_iter()
        .for_each(|n| k.store_async(k.in_block(tile, 0), &vec![k.lane(); n], barrier.in_block(0)));
    barrier.wait_for_peers(1);
    k.cluster_arrive();
    k.cluster_wait();
}

fn multiplies(k: &Builder, atom: &Atom) {
    let (sum, layout) =
        (k.fragment(atom, Role::Accumulator), SharedLayout::swizzled(256, 128, Swizzle::Bytes128));
    let tile = k.shared_at("tile", 0, layout.bytes());
    let words = |role| {
        let count = atom.layout(role).map_or(0, |layout| layout.slot_count()) * atom.input.bytes() / 4;
        (0..count)
            .map(|word| k.load(Space::Shared, DType::U32, tile + k.thread() * 64 + 4 * word, true))
            .collect()
    };
    let [a, b]: [Vec<_>; 2] = [Role::A, Role::B].map(words);
    sum.fill(0);
    if atom.is_asynchronous {
        let shared = |major| MmaOperand::Shared(Descriptor::new(tile, &layout, major));
        let other = shared(if atom.input.bytes() == 2 { Major::Outer } else { Major::Inner });
        k.for_range(0, k.argument(4), |step| {
            k.fence_multiplies();
            sum.accumulate_if(step.gt(0), shared(Major::Inner), other);
            sum.accumulate(MmaOperand::Words(&a), other);
            k.commit_multiplies();
            k.wait_multiplies(1);
        });
        k.wait_multiplies(0);
    } else {
        sum.set(1, 2);
        sum.accumulate(MmaOperand::Words(&a), MmaOperand::Words(&b));
    }
    keep(
        (1..atom.layout(Role::Accumulator).unwrap().slot_count())
            .fold(sum.get(0), |total, slot| total + sum.get(slot)),
    );
}

fn roles(k: &Builder) {
    k.if_else(k.block().eq(0), || k.lower_registers(24), || k.raise_registers(232));
}

#[test]
#[ignore = "needs ptxas on the PATH"]
fn ptxas_assembles_every_operation_for_every_architecture_without_a_remark_or_a_call_to_the_driver() {
    let folder = tempfile::tempdir().unwrap();
    let (source, binary) = (folder.path().join("kernel.ptx"), folder.path().join("kernel.cubin"));
    // An older ptxas knows only some of the targets.
    let targets = std::env::var("WARPLOOM_TEST_TARGETS").unwrap_or("sm_".into());
    for name in Target::names().filter(|name| name.starts_with(&targets)) {
        let target = Target::named(name).unwrap();
        let mut texts = vec![ptx(&target, arithmetic), ptx(&target, control), ptx(&target, memory)];
        texts.extend(target.has(Capability::Tma).then(|| ptx(&target, tensor_copies)));
        texts.extend(target.has(Capability::RegisterBudgets).then(|| ptx(&target, roles)));
        let atoms = target.atoms.iter().filter(|atom| matches!(atom.shape[1], 8 | 256));
        texts.extend(atoms.map(|atom| ptx(&target, |k| multiplies(k, atom))));
        for text in texts {
            std::fs::write(&source, &text).unwrap();
            let ran =
                Command::new("ptxas").args(["-arch", name, "-o"]).args([&binary, &source]).output().unwrap();
            let remarks = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
            // For plain sm_100 it warns that later architectures may be slow at a multicast.
            let is_harmless = |remark: &str| name == "sm_100" && remark.contains("Advisory: '.multicast");
            assert!(ran.status.success() && remarks.lines().all(is_harmless), "{text}\n{name}: {remarks}");
            // What the hardware lacks becomes a call to the driver, which reserves a stack for every resident thread.
            let code = std::fs::read(&binary).unwrap();
            assert!(!String::from_utf8_lossy(&code).contains("__cuda_syscall"), "{text}\n{name}");
        }
    }
}

#[test]
fn a_branch_around_one_arrival_becomes_a_predicate() {
    let text = hopper(|k| {
        let empty = Barrier::at(k.shared("empty", 32, 8));
        k.when(k.lane().lt(2), || empty.nth(k.block()).in_block(k.lane()).arrive());
    });
    assert!(text.contains("@%p0 mbarrier.arrive.shared::cluster.b64 _") && !text.contains("bra"), "{text}");
}

#[test]
fn only_the_wait_for_other_blocks_stores_has_cluster_scope() {
    let text = hopper(tensor_copies);
    let count = |form| text.matches(form).count();
    assert_eq!(["try_wait.parity.acquire.cluster.shared", "try_wait.parity.shared"].map(count), [1, 3]);
}

#[test]
fn a_loop_has_a_guard_only_if_it_may_be_skipped() {
    let branches = |known: bool| {
        let text =
            hopper(|k| k.for_range(0, if known { k.constant(Type::U32, 4) } else { k.argument(4) }, keep));
        text.matches("bra").count()
    };
    assert_eq!((branches(true), branches(false)), (1, 2));
}

#[test]
fn a_parameter_is_read_in_each_branch_that_uses_it() {
    let text = hopper(|k| {
        let number = k.argument(1);
        k.if_else(k.lane().lt(2), || keep(number * number), || keep(number));
    });
    assert!(text.matches("ld.param").count() == 2 && text.find("bra") < text.find("ld.param"), "{text}");
}

#[test]
fn a_kernel_that_overlaps_the_previous_one_has_no_load_that_ptxas_may_hoist() {
    let read = |k: &Builder| keep(k.load(Space::ReadOnly, DType::F32, k.pointer(Buffer::Bound(0)), true));
    let dependent = hopper(|k| {
        k.wait_for_previous();
        read(k);
    });
    assert!(hopper(read).contains("ld.global.nc") && !dependent.contains(".nc"), "{dependent}");
}

#[test]
fn only_words_of_one_sign_multiply_in_one_widening_instruction() {
    let text = hopper(|k| {
        let [unsigned, signed] = [Type::U32, Type::I32].map(|ty| k.scalar(0, ty).to(Type::I64));
        [unsigned * unsigned, signed * 12, unsigned * signed, unsigned * -4].into_iter().for_each(keep);
    });
    let count = |opcode| text.matches(opcode).count();
    assert_eq!(["mul.wide.u32", "mul.wide.s32", "mul.lo.s64"].map(count), [1, 1, 2], "{text}");
}

#[test]
fn the_version_is_the_oldest_that_has_what_the_kernel_uses() {
    assert!(ptx(&Target::named("sm_80").unwrap(), memory).starts_with(".version 7.0\n.target sm_80\n"));
    assert!(hopper(memory).starts_with(".version 8.0\n.target sm_90a\n"));
    assert!(hopper(tensor_copies).starts_with(".version 8.1\n"));
}
