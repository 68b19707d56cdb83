//! A program as JSON, for launchers that have only the GPU's driver. `docs/manifest.md` defines the format.

use serde::Serialize;
use serde_json::Value;
use warploom_core::{Result, ensure};
use warploom_kernel::emit::ArgumentLayout;
use warploom_kernel::{Address, Argument, Buffer, Isa, Launch, Parameter, Program, Swizzle, Type};

use crate::{EmittedKernel, Plan, Target};

/// The format's version. It rises when a reader of the last version would launch wrongly. A new field alone does not
/// raise it.
const VERSION: u32 = 1;

/// A product's kernels, with all that another program needs to launch them through the GPU's driver alone.
///
/// [`Matmul::manifest`](crate::Matmul::manifest) makes one.
#[derive(Clone, Debug)]
pub struct Manifest {
    target: Target,
    plan: Plan,
    program: Program,
    bindings: Bindings,
    kernels: Vec<EmittedKernel>,
    /// For each launch, the index of its kernel.
    kernel_indices: Vec<usize>,
}

/// What a program's bound buffers and scalars are to its caller.
#[derive(Clone, Debug)]
pub(crate) struct Bindings {
    pub(crate) buffers: Vec<BufferEntry>,
    /// For each [`Buffer::Bound`], the name of the caller's buffer that holds it, and its offset there in bytes.
    pub(crate) places: Vec<(String, i64)>,
    /// For each [`Argument::Scalar`], its name and its bits.
    pub(crate) scalars: Vec<(String, u64)>,
}

/// One of the caller's tensors.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct BufferEntry {
    pub(crate) name: String,
    pub(crate) access: Access,
    pub(crate) dtype: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) strides: Vec<isize>,
    pub(crate) bytes: isize,
    pub(crate) alignment: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) quantization: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Access {
    Read,
    Write,
    ReadWrite,
}

#[derive(Serialize)]
struct Document<'a> {
    format: &'static str,
    version: u32,
    target: String,
    language: &'static str,
    warp_size: u32,
    plan: String,
    buffers: &'a [BufferEntry],
    scratch_bytes: u64,
    launches: Vec<LaunchEntry<'a>>,
}

#[derive(Serialize)]
struct LaunchEntry<'a> {
    file: &'a str,
    entry: &'a str,
    blocks: u32,
    threads: u32,
    cluster: u32,
    shared_bytes: u32,
    dependent: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    indirect: Option<bool>,
    arguments: Vec<ArgumentEntry<'a>>,
}

#[derive(Serialize)]
struct ArgumentEntry<'a> {
    name: &'a str,
    #[serde(rename = "type")]
    ty: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    at: Option<usize>,
    #[serde(flatten)]
    contents: Contents<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Contents<'a> {
    Number {
        value: Value,
    },
    Scalar {
        scalar: &'a str,
        value: Value,
    },
    Pointer(Place<'a>),
    TensorMap {
        #[serde(flatten)]
        base: Place<'a>,
        element_bytes: u32,
        sizes: &'a [u64],
        strides: &'a [u64],
        box_sizes: &'a [u32],
        swizzle_bytes: u32,
    },
}

#[derive(Serialize)]
struct Place<'a> {
    buffer: &'a str,
    offset: i64,
}

impl Manifest {
    /// The `format` field, with which every manifest starts.
    #[doc(hidden)]
    pub const FORMAT: &str = "warploom-manifest";

    /// The name of the scratch memory, which no other buffer may have.
    pub(crate) const SCRATCH: &str = "scratch";

    pub(crate) fn new(target: &Target, plan: Plan, program: Program, bindings: Bindings) -> Result<Self> {
        let (kernels, kernel_indices) = EmittedKernel::all_of(&program, target)?;
        Ok(Self { target: target.clone(), plan, program, bindings, kernels, kernel_indices })
    }

    /// The kernels that the launches run, each once, in the order of their first launch.
    pub fn kernels(&self) -> &[EmittedKernel] {
        &self.kernels
    }

    /// The manifest as JSON. `files` says where each of the [`kernels`](Self::kernels) is stored, from the manifest's
    /// own folder.
    pub fn to_json(&self, files: &[impl AsRef<str>]) -> Result<String> {
        let (wanted, given) = (self.kernels.len(), files.len());
        ensure!(given == wanted, Invalid, "there are {wanted} kernels, and each needs a file, not {given}");
        let launches = self.program.launches.iter().zip(&self.kernel_indices);
        let document = Document {
            format: Self::FORMAT,
            version: VERSION,
            target: self.target.to_string(),
            language: match self.target.0.isa {
                Isa::Ptx { .. } => "ptx",
                Isa::Spirv(_) => "spirv",
                Isa::AmdGpu { .. } => "llvm",
            },
            warp_size: self.target.0.hardware.warp_size,
            plan: self.plan.to_string(),
            buffers: &self.bindings.buffers,
            scratch_bytes: self.program.scratch_bytes,
            launches: launches.map(|(launch, &index)| self.launch(launch, files[index].as_ref())).collect(),
        };
        Ok(serde_json::to_string_pretty(&document).expect("every key is a string") + "\n")
    }

    fn launch<'a>(&'a self, launch: &'a Launch, file: &'a str) -> LaunchEntry<'a> {
        let Launch { kernel, blocks, cluster, arguments, .. } = launch;
        let layout = match &self.target.0.isa {
            Isa::Spirv(features) => Some(ArgumentLayout::new(kernel, features)),
            Isa::Ptx { .. } | Isa::AmdGpu { .. } => None,
        };
        let entry = |index: usize| {
            let (ty, contents) = self.argument(kernel.parameters()[index], &arguments[index]);
            let at = layout.as_ref().map(|layout| layout.ranges[index].start);
            ArgumentEntry { name: &kernel.parameter_names()[index], ty, at, contents }
        };
        LaunchEntry {
            file,
            entry: kernel.name(),
            blocks: *blocks,
            threads: kernel.threads(),
            cluster: *cluster,
            shared_bytes: kernel.shared_bytes(),
            dependent: launch.is_dependent,
            indirect: layout.as_ref().map(|layout| layout.is_indirect),
            arguments: (0..arguments.len()).map(entry).collect(),
        }
    }

    /// The name of the type of `parameter`, and how it is filled with `argument`.
    fn argument<'a>(&'a self, parameter: Parameter, argument: &'a Argument) -> (String, Contents<'a>) {
        match (argument, parameter) {
            (&Argument::Bits(bits), Parameter::Value(ty)) => {
                (ty.to_string(), Contents::Number { value: number(ty, bits) })
            }
            (&Argument::Scalar(index), Parameter::Value(ty)) => {
                let (scalar, bits) = &self.bindings.scalars[index];
                (ty.to_string(), Contents::Scalar { scalar, value: number(ty, *bits) })
            }
            (Argument::Address(address), _) => ("pointer".into(), Contents::Pointer(self.place(address))),
            (Argument::TensorMap(map), _) => {
                let contents = Contents::TensorMap {
                    base: self.place(&map.base),
                    element_bytes: map.element_bytes,
                    sizes: &map.sizes,
                    strides: &map.strides,
                    box_sizes: &map.box_sizes,
                    swizzle_bytes: if map.swizzle == Swizzle::None { 0 } else { map.swizzle.bytes() },
                };
                ("tensor_map".into(), contents)
            }
            (_, Parameter::TensorMap) => unreachable!("the builder binds a tensor map to such a parameter"),
        }
    }

    fn place(&self, &Address { buffer, offset }: &Address) -> Place<'_> {
        match buffer {
            Buffer::Scratch => Place { buffer: Self::SCRATCH, offset },
            Buffer::Bound(index) => {
                let (buffer, start) = &self.bindings.places[index];
                Place { buffer, offset: start + offset }
            }
        }
    }
}

/// The number of type `ty` that has these `bits`. JSON has no infinity or NaN, so those are strings.
fn number(ty: Type, bits: u64) -> Value {
    let float = |value: f64| if value.is_finite() { value.into() } else { value.to_string().into() };
    match ty {
        Type::F32 => float(f32::from_bits(bits as u32).into()),
        Type::F64 => float(f64::from_bits(bits)),
        Type::I32 => (bits as i32).into(),
        Type::I64 => (bits as i64).into(),
        Type::U32 => (bits as u32).into(),
        _ => bits.into(),
    }
}
