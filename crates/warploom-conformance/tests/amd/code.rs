//! Real code objects, made by LLVM and by ROCm's compiler library, and what is in them.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use warploom::DType;
use warploom_core::Problem;
use warploom_kernel::{Atom, Buffer, Builder, Family, Launch, Space, Target, Type, emit};

use crate::kernels::{self, Operations};
use crate::product::Product;
use crate::{NAMED, SUPPORTED, folder, index, open, take_calls};

fn tool(name: &str, options: &[&str], file: &Path) -> String {
    let mut command = Command::new(folder("LLVM").join(name));
    let output = command.args(options).arg(file).current_dir(file.parent().unwrap()).output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && complaints.is_empty(), "{name}: {complaints}");
    String::from_utf8(output.stdout).unwrap()
}

/// A code object's instructions and its metadata.
struct Code {
    assembly: String,
    notes: String,
}

impl Code {
    fn read(file: &Path) -> Self {
        Self {
            assembly: tool("llvm-objdump", &["-d"], file),
            notes: tool("llvm-readelf", &["--notes"], file),
        }
    }

    fn by_llvm(text: &[u8], processor: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (file, cpu) = (|name| folder.path().join(name), format!("-mcpu={processor}"));
        std::fs::write(file("kernel.ll"), text).unwrap();
        tool("opt", &["-O3", &cpu, "-o", "kernel.bc"], &file("kernel.ll"));
        tool("llc", &["-O3", &cpu, "-filetype=obj", "-o", "kernel.o"], &file("kernel.bc"));
        tool("ld.lld", &["-shared", "--no-undefined", "-o", "kernel.co"], &file("kernel.o"));
        Self::read(&file("kernel.co"))
    }

    /// Those that this thread has handed to the stand-in for HIP since its calls were last taken.
    fn loaded() -> Vec<Self> {
        let read = |call: &String| Some(Self::read(call.strip_prefix("hipModuleLoadData ")?.as_ref()));
        take_calls().iter().filter_map(read).collect()
    }

    fn count(&self, instruction: &str) -> usize {
        self.assembly.lines().filter(|line| line.trim_start().starts_with(instruction)).count()
    }

    fn number(&self, key: &str) -> u32 {
        let value = self.notes.lines().find_map(|line| line.split_once(&format!(".{key}:")));
        value.expect(key).1.trim().parse().unwrap()
    }
}

/// How the assembler's name for an atom's instruction starts.
fn mnemonic(atom: &Atom) -> String {
    let ([m, _, k], sum) = (atom.shape, if atom.input.is_float() { "f32" } else { "i32" });
    let family = if atom.family == Family::Mfma { "mfma" } else { "wmma" };
    format!("v_{family}_{sum}_{m}x{m}x{k}")
}

/// Every operation and atom compiles, and keeps its meaning.
fn compiles_everything(target: &Target, compile: impl Fn(Launch) -> Code) {
    let code = compile(Operations::new(target).launch);
    assert_eq!(code.number("wavefront_size"), target.hardware.warp_size);
    assert_eq!(code.number("private_segment_fixed_size"), 0);

    for atom in target.atoms.iter() {
        let code = compile(kernels::product(target, atom));
        assert_eq!(code.count(&mnemonic(atom)), 2, "{} {atom}\n{}", target.name, code.assembly);
    }

    let k = Builder::new("two_roundings", target, 64);
    let [a, b, c] = [0, 1, 2].map(|index| k.scalar(index, Type::F32));
    k.store(Space::Global, DType::F32, k.pointer(Buffer::Bound(0)), a * b + c, true);
    let code = compile(k.finish(1).unwrap());
    assert!(code.assembly.contains("_mul_f32") && !code.assembly.contains("fma"), "{}", code.assembly);
}

/// The planner's own choices: for a large product of each type and layout, a thin one, and one of odd sizes.
fn default_kernels_are_sound(target: &Target, compile: impl Fn(Launch) -> Code) {
    let linear = |dtype, size| Product::dense(dtype, size, "").along_k([true; 2]);
    let products = [
        Product::dense(DType::F16, [4096; 3], ""),
        linear(DType::BF16, [4096; 3]).fused(),
        Product::dense(DType::F32, [4096; 3], ""),
        linear(DType::I8, [4096; 3]),
        linear(DType::BF16, [16, 4096, 4096]),
        Product::dense(DType::F16, [1001, 1000, 999], ""),
    ];
    // Products may share a kernel, which a back end compiles only once.
    let mut codes = HashMap::new();
    for product in products {
        let Problem { compute: dtype, m, n, k, .. } = product.problem;
        let name = format!("{} {dtype} {m}x{n}x{k} {}", target.name, product.plan(target));
        for launch in product.program(target).launches {
            let is_main = launch.kernel.name() == "gemm";
            let code = codes.entry(launch.kernel.fingerprint()).or_insert_with(|| compile(launch));
            assert_eq!(code.number("private_segment_fixed_size"), 0, "{name} uses scratch");
            if is_main {
                let atom = target.atoms.iter().find(|atom| atom.input == dtype);
                assert!(atom.is_none_or(|atom| code.count(&mnemonic(atom)) > 0), "{name}");
                // In a thin product a lane may have only four outputs.
                let widths = &["dwordx4", "b128", "dwordx2", "b64"][..if m > 16 { 2 } else { 4 }];
                let wide: usize =
                    widths.iter().map(|width| code.count(&format!("buffer_store_{width}"))).sum();
                assert!(
                    wide > 0 && wide == code.count("buffer_store") + code.count("global_store"),
                    "{name}"
                );
            }
        }
    }
}

mod llvm {
    use super::*;

    fn compile(launch: &Launch, target: &Target) -> Code {
        Code::by_llvm(&emit::emit(&launch.kernel, target).unwrap(), &target.name)
    }

    #[test]
    #[ignore = "needs LLVM 22"]
    fn default_kernels_have_matrix_instructions_and_wide_stores_and_no_scratch() {
        for target in NAMED.iter().map(|name| Target::named(name).unwrap()) {
            default_kernels_are_sound(&target, |launch| compile(&launch, &target));
        }
    }

    #[test]
    #[ignore = "needs LLVM 22"]
    fn every_operation_and_atom_compiles() {
        for name in SUPPORTED {
            let target = Target::amd(name).unwrap();
            compiles_everything(&target, |launch| compile(&launch, &target));
        }
    }
}

mod comgr {
    use warploom_driver::{Api, Backend};

    use super::*;

    /// ROCm 6.3 came before this processor.
    const TOO_NEW: &str = "gfx950";

    fn compile(launch: Launch, backend: &dyn Backend) -> Code {
        backend.prepare(&kernels::program(launch)).unwrap();
        Code::loaded().remove(0)
    }

    #[test]
    #[ignore = "needs ROCm 6.3 and the stand-in for HIP"]
    fn default_kernels_have_matrix_instructions_and_wide_stores_and_no_scratch() {
        for name in NAMED.iter().filter(|&&name| name != TOO_NEW) {
            // Plans are those of a whole card, not of the stand-in's few cores.
            let backend = open(name);
            default_kernels_are_sound(&Target::named(name).unwrap(), |launch| compile(launch, &*backend));
        }
    }

    #[test]
    #[ignore = "needs ROCm 6.3 and the stand-in for HIP"]
    fn every_operation_and_atom_compiles() {
        for backend in SUPPORTED.iter().filter(|&&name| name != TOO_NEW).map(|name| open(name)) {
            compiles_everything(backend.target(), |launch| compile(launch, &*backend));
        }
    }

    #[test]
    #[ignore = "needs ROCm 6.3 and the stand-in for HIP"]
    fn a_processor_that_it_does_not_know_is_refused_by_name() {
        let refusal = Api::Hip.open(index(TOO_NEW)).err().unwrap().to_string();
        assert!(refusal.starts_with("comgr 2.8 cannot compile for gfx950"), "{refusal}");
    }
}
