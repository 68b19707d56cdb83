//! The emitted LLVM IR, run on the host by the stand-ins, with matrix instructions that follow AMD's tables.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use warploom::DType;
use warploom_conformance::{Scale, Suite};
use warploom_core::Problem;
use warploom_kernel::{Buffer, Builder, Role, Target, emit};

use crate::kernels::{self, Operations};
use crate::product::{Product, STORES};
use crate::{NAMED, SUPPORTED, index, open, standin};

#[test]
#[ignore = "needs the stand-ins for ROCm"]
fn every_operation_agrees_with_the_simulator() {
    for name in NAMED {
        let backends = [open(name), warploom_driver::simulate(name).unwrap()];
        let Operations { launch, rows } = Operations::new(backends[0].target());
        let width = Operations::WIDTH as usize;
        let [got, want] = backends.map(|it| kernels::run(&*it, launch.clone(), rows.len() * width).unwrap());
        for (index, (got, want)) in got.into_iter().zip(want).enumerate() {
            let (row, [x, y]) = (&rows[index / width], [got, want].map(f32::from_bits));
            let is_near = row.starts_with("about") && (x - y).abs() <= 1e-6 * y.abs();
            assert!(
                got == want || is_near,
                "{name}: {row} in thread {}: {got:#x}, not {want:#x}",
                index % width
            );
        }
    }
}

#[test]
#[ignore = "needs the stand-ins for ROCm"]
fn every_atom_multiplies_exactly() {
    for backend in SUPPORTED.iter().map(|name| open(name)) {
        let target = backend.target();
        for atom in target.atoms.iter() {
            let [m, n, k] = atom.shape;
            let element = |role, place| kernels::element(role, place) as i32 - kernels::centre(atom);
            let sum = |at| (0..k).map(move |k| element(Role::A, [at / n, k]) * element(Role::B, [at % n, k]));
            let want: Vec<_> = (0..m * n).map(|at| (2 * sum(at).sum::<i32>() + 1) as u32).collect();
            let got = kernels::run(&*backend, kernels::product(target, atom), want.len()).unwrap();
            assert!(got == want, "{} {atom}", target.name);
        }
    }
}

#[test]
#[ignore = "needs the stand-ins for ROCm"]
fn every_atom_gives_exact_ragged_products_with_both_epilogues() {
    let mut seeds = 1000..;
    for backend in NAMED.iter().map(|name| open(name)) {
        for (index, atom) in backend.target().atoms.iter().enumerate() {
            for (store, seed) in [STORES[0], STORES[1 + index % 2]].into_iter().zip(&mut seeds) {
                Product::ragged(atom, store, seed).check(&*backend);
            }
        }
    }
}

#[test]
#[ignore = "needs the stand-ins for ROCm"]
fn every_processor_multiplies_without_a_matrix_unit() {
    for (name, dtype) in SUPPORTED.iter().zip([DType::F32, DType::F64, DType::I8, DType::F16].repeat(2)) {
        let mut product = Product::dense(dtype, [67, 45, 53], "atom=fma");
        let Problem { a, b, output, .. } = &mut product.problem;
        for (matrix, axis) in [(a.data_mut(), 0), (b.data_mut(), 1), (output, 0)] {
            (matrix.strides[axis], matrix.alignment) = (64, 16);
        }
        product.check(&*open(name));
    }
}

#[test]
#[ignore = "needs the stand-ins for ROCm"]
fn tensors_may_reach_past_the_range_of_a_buffer_resource() {
    for backend in ["gfx942", "gfx1201"].map(open) {
        Product::far().iter().for_each(|product| product.check(&*backend));
    }
}

#[test]
#[ignore = "needs the stand-ins for ROCm"]
fn the_conformance_suites_random_products_are_right() {
    for (name, first) in NAMED.iter().zip((0..).step_by(100)) {
        let device = format!("hip:{}", index(name)).parse().unwrap();
        let mut ran = 0;
        Suite { scale: Scale::Small, ..Suite::new(&device) }.random(first..first + 8, |outcome| {
            assert!(outcome.failure.is_none(), "{name}: {outcome}");
            ran += 1;
        });
        assert_eq!(ran, 8);
    }
}

#[test]
#[ignore = "needs the stand-ins for ROCm"]
fn the_pitfalls_are_avoided() {
    // The stand-in is slow, so the two families take every other one.
    for (share, name) in ["gfx942", "gfx1201"].into_iter().enumerate() {
        let (device, mut ran) = (format!("hip:{}", index(name)).parse().unwrap(), 0);
        let suite =
            Suite { scale: Scale::Small, is_emulated: true, share: (share, 2), ..Suite::new(&device) };
        suite.pitfalls("", |outcome| {
            assert!(outcome.failure.is_none(), "{name}: {outcome}");
            ran += 1;
        });
        assert!(ran >= 19, "only {ran} ran");
    }
}

/// Runs one wave of a kernel whose one argument is an address, and gives the stand-in's complaint.
fn fault(text: &str, lanes: u32) -> Option<String> {
    type Pointer = *mut c_void;
    type Launch = unsafe extern "C" fn(
        Pointer,
        u32,
        u32,
        u32,
        u32,
        u32,
        u32,
        u32,
        usize,
        *mut Pointer,
        Pointer,
    ) -> c_int;
    let (text, mut output) = (CString::new(text).unwrap(), [0_u32; 64]);
    let (mut module, mut function, mut address) = (null_mut(), null_mut(), output.as_mut_ptr());
    let mut arguments = [(&raw mut address).cast()];
    // SAFETY: the signatures are the stand-in's, and the kernel keeps within the output.
    unsafe {
        let load: unsafe extern "C" fn(*mut Pointer, *const c_char) -> c_int = standin("hipModuleLoadData");
        let find: unsafe extern "C" fn(*mut Pointer, Pointer, *const c_char) -> c_int =
            standin("hipModuleGetFunction");
        let explain: unsafe extern "C" fn(c_int) -> *const c_char = standin("hipGetErrorString");
        assert_eq!(
            (load(&mut module, text.as_ptr()), find(&mut function, module, c"store".as_ptr())),
            (0, 0)
        );
        let launch: Launch = standin("hipModuleLaunchKernel");
        let status = launch(function, 1, 1, 1, lanes, 1, 1, 0, 0, arguments.as_mut_ptr(), null_mut());
        (status != 0).then(|| CStr::from_ptr(explain(status)).to_string_lossy().into())
    }
}

#[test]
#[ignore = "needs the stand-ins for ROCm"]
fn a_buffer_resource_with_another_targets_flags_is_rejected() {
    let [cdna, rdna] = [0x0002_0000, 0x3100_4000].map(|flags: u32| format!("i32 {flags}, i32 3"));
    for name in NAMED {
        let target = Target::named(name).unwrap();
        let lanes = target.hardware.warp_size;
        let k = Builder::new("store", &target, lanes);
        k.buffer_store(k.pointer(Buffer::Bound(0)), 100, k.thread() * 4, 4, &[k.thread()]);
        let text = String::from_utf8(emit::emit(&k.finish(1).unwrap().kernel, &target).unwrap()).unwrap();
        let wrong = if lanes == 64 { text.replace(&cdna, &rdna) } else { text.replace(&rdna, &cdna) };
        assert_eq!(fault(&text, lanes), None, "{name}");
        assert_eq!(fault(&wrong, lanes).unwrap(), "a buffer resource has another target's flags");
    }
}
