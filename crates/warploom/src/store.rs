//! Tuned plans on disk: one small text file for each product on each kind of device.
//!
//! ```text
//! warploom tuned plan, version 1
//! device: NVIDIA H100 80GB HBM3, sm_90a, 132 cores
//! product: 16x4096x4096 in bf16; bf16 [4096, 1] at 128; bf16 [1, 4096] at 128; bf16 [4096, 1] at 128
//! plan: atom=wgmma,tile=64x16x128,..
//! ```
//!
//! The two middle lines are the key, so their words are part of the format, in which `cores` counts SMs. The product's
//! matrices come in the order of [`Problem::slots`].
//!
//! A file appears whole or not at all, so processes need no lock. One that is cut, damaged, of another version or
//! from another device counts as absent. Compiled code is not kept here, since each driver has a cache of its own.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use etcetera::BaseStrategy;
use warploom_core::{Matrix, Node, OperandId, Problem, Slot, error};
use warploom_driver::Backend;

use crate::{Plan, Result};

const VERSION: u32 = 1;
const LONGEST_ENTRY: u64 = 1 << 14;

/// The tuned plans of one kind of device.
pub(crate) struct Store {
    folder: Result<PathBuf>,
    device: String,
}

impl Store {
    /// Warploom's cache, which need not exist yet.
    pub(crate) fn usual_folder() -> Result<PathBuf> {
        match std::env::var_os("WARPLOOM_CACHE_DIR").filter(|folder| !folder.is_empty()) {
            Some(folder) => Ok(folder.into()),
            None => etcetera::choose_base_strategy()
                .map(|folders| folders.cache_dir().join("warploom"))
                .map_err(|_| error!(Io, "there is no home folder for the cache; set WARPLOOM_CACHE_DIR")),
        }
    }

    pub(crate) fn new(cache: Result<PathBuf>, backend: &dyn Backend) -> Self {
        let (model, target) = (&backend.description().model, backend.target());
        let device = format!("{model}, {}, {} cores", target.name, target.hardware.sm_count);
        Self { folder: cache.map(|cache| cache.join("tuned")), device }
    }

    /// Where a product's entry is, and all of its text before the plan.
    fn entry(&self, problem: &Problem, fixed: &Plan) -> Result<(PathBuf, String)> {
        let (device, product) = (&self.device, describe(problem, fixed));
        let heading =
            format!("warploom tuned plan, version {VERSION}\ndevice: {device}\nproduct: {product}\nplan: ");
        let name =
            format!("{}-{}-{:08x}.txt", sizes(problem), problem.compute, crc32fast::hash(heading.as_bytes()));
        Ok((self.folder.clone()?.join(name), heading))
    }

    /// The plan that was tuned for this product. It need not be legal any more.
    pub(crate) fn find(&self, problem: &Problem, fixed: &Plan) -> Option<warploom_gemm::Plan> {
        let (path, heading) = self.entry(problem, fixed).ok().filter(|(path, _)| path.is_file())?;
        let text = io::read_to_string(File::open(path).ok()?.take(LONGEST_ENTRY)).ok()?;
        // The start of a plan may be a plan too, so only the end of the line shows that nothing is missing.
        text.strip_prefix(&heading)?.strip_suffix('\n')?.parse().ok()
    }

    /// The numbers of rows at which a product of the same other sizes was tuned, on any device.
    pub(crate) fn rows_like(&self, problem: &Problem) -> BTreeSet<u64> {
        let rest = format!("x{}x{}-{}-", problem.n, problem.k, problem.compute);
        let entries = self.folder.iter().flat_map(fs::read_dir).flatten().flatten();
        let rows = |name: &str| name.split_once(&rest)?.0.rsplit('x').next()?.parse().ok();
        entries.filter_map(|entry| rows(entry.file_name().to_str()?)).collect()
    }

    /// Stores a plan in place of any earlier one, and says where.
    pub(crate) fn keep(
        &self,
        problem: &Problem,
        fixed: &Plan,
        plan: &warploom_gemm::Plan,
    ) -> Result<PathBuf> {
        let ((path, heading), folder) = (self.entry(problem, fixed)?, self.folder.clone()?);
        replace(&folder, &path, &format!("{heading}{plan}\n")).map(|()| path).map_err(|why| {
            let (folder, why) = (folder.display(), why.kind());
            error!(
                Io,
                "cannot store a tuned plan in {folder}: {why}; set WARPLOOM_CACHE_DIR to another folder"
            )
        })
    }
}

fn replace(folder: &Path, path: &Path, text: &str) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = AtomicWriteFile::open(path)?;
    file.write_all(text.as_bytes())?;
    file.commit()
}

fn sizes(Problem { batch, m, n, k, .. }: &Problem) -> String {
    batch.iter().chain([m, n, k]).map(u64::to_string).collect::<Vec<_>>().join("x")
}

/// What bears on a product's speed. Two products that read the same here share a plan, if it is legal for both.
fn describe(problem: &Problem, fixed: &Plan) -> String {
    // With one row, an operand's pitch only tells whether its shape has that axis.
    let mut problem = problem.clone();
    if problem.m == 1 {
        problem.operands.iter_mut().for_each(|operand| operand.strides[0] = 0);
    }
    let problem @ Problem { epilogue, options, .. } = &problem;
    let matrix = |(slot, matrix): (Slot, &Matrix)| {
        // The key has B as the caller does, K x N.
        let Matrix { dtype, strides, batch_strides, alignment } =
            if slot.operand() == Some(OperandId::B) { &matrix.transposed() } else { matrix };
        format!("{dtype} {:?} at {alignment}", [&batch_strides[..], strides].concat())
    };
    let matrices = problem.matrices().map(matrix);
    let activations = epilogue.nodes().iter().filter_map(|node| match node {
        Node::Activate(activation, _) => Some(activation.to_string()),
        _ => None,
    });
    let notes = [
        (!epilogue.is_identity()).then(|| format!("an epilogue of {} steps", epilogue.nodes().len())),
        problem.b.constant.then(|| "constant weight".to_owned()),
        options.batch_invariant.then(|| "batch invariant".to_owned()),
        options.core_limit.map(|count| format!("{count} cores")),
        (*fixed != Plan::default()).then(|| format!("given {fixed}")),
    ];
    let head = format!("{} in {}", sizes(problem), problem.compute);
    [head]
        .into_iter()
        .chain(matrices)
        .chain(notes.into_iter().flatten())
        .chain(activations)
        .collect::<Vec<_>>()
        .join("; ")
}
