//! `warploom emit`, which needs no device and reads no data.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use warploom::EmittedKernel;
use warploom::files::{Manifest, Output};

use crate::failure::{Failure, Outcome, tell};
use crate::flags::ProblemFlags;
use crate::output;

#[derive(Args)]
pub(crate) struct Emit {
    /// Writes Warploom's own IR instead
    #[arg(long)]
    ir: bool,
    /// Writes to a file. Of several kernels, the last gets this name, and the others FILE's with .1, .2, ...
    /// before its extension
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Also writes JSON that says how to launch the kernels with only the GPU's driver
    #[arg(long, value_name = "FILE", requires = "output", conflicts_with = "ir")]
    manifest: Option<PathBuf>,
    #[command(flatten)]
    problem: ProblemFlags,
}

impl Emit {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        let manifest = self.problem.open()?.planned()?.manifest(&self.problem.target()?)?;
        let kernels = manifest.kernels();
        if kernels.is_empty() {
            return Err(Failure::Failed("the result is empty, so the product has no kernel".into()));
        }
        if let Some(path) = &self.output {
            return self.write_files(&manifest, path);
        }
        let first = self.code(&kernels[0]);
        let is_binary = str::from_utf8(first).is_err() || first.contains(&0);
        if is_binary && (kernels.len() > 1 || io::stdout().is_terminal()) {
            return Err(Failure::Usage("SPIR-V is binary; give -o FILE, or --ir for text".into()));
        }
        Ok(kernels.iter().try_for_each(|kernel| out.write_all(self.code(kernel)))?)
    }

    fn code<'k>(&self, kernel: &'k EmittedKernel) -> &'k [u8] {
        if self.ir { kernel.ir.as_bytes() } else { &kernel.code }
    }

    /// Writes the kernels to `path` and beside it, and then any manifest. If one file is refused, none is written.
    fn write_files(&self, manifest: &Manifest, path: &Path) -> Outcome {
        let kernels = manifest.kernels();
        let name = |number| match number == kernels.len() || is_stream(path) {
            true => path.to_owned(),
            false => numbered(path, number),
        };
        let files =
            (1..=kernels.len()).map(|number| output::kernel(&name(number))).collect::<Outcome<Vec<_>>>()?;
        let described = self.manifest.as_deref().map(|path| describe(manifest, path, &files)).transpose()?;
        for (number, (kernel, file)) in (1..).zip(kernels.iter().zip(files)) {
            file.replace(&[self.code(kernel)])?;
            if kernels.len() > 1 {
                tell(format_args!(
                    "note: kernel {number}, {}, is in {}",
                    kernel.name,
                    name(number).display()
                ));
            }
        }
        Ok(described.into_iter().try_for_each(|(file, json)| file.replace(&[json.as_bytes()]))?)
    }
}

/// The output at `path`, and the text of a `manifest` there whose kernels are in `files`.
fn describe(manifest: &Manifest, path: &Path, files: &[Output]) -> Outcome<(Output, String)> {
    if files.iter().any(|file| is_stream(file.path())) {
        return Err(Failure::Usage("a manifest names its kernels' files, so -o must be a file".into()));
    }
    let output = output::manifest(path)?;
    output::expect_distinct(files.iter().chain([&output]).map(Output::path))?;
    let folder = match is_stream(output.path()) {
        true => Path::new(".").canonicalize()?,
        false => output.path().with_file_name(""),
    };
    let name = |file: &Output| {
        relative(file.path(), &folder).into_os_string().into_string().map_err(|name| {
            Failure::Usage(format!("JSON cannot hold the name {}, which is not Unicode", name.display()))
        })
    };
    let json = manifest.to_json(&files.iter().map(name).collect::<Outcome<Vec<_>>>()?)?;
    Ok((output, json))
}

fn is_stream(path: &Path) -> bool {
    path.exists() && !path.is_file()
}

/// `kernel.ptx` becomes `kernel.1.ptx`.
fn numbered(path: &Path, number: usize) -> PathBuf {
    path.with_extension(number.to_string()).with_added_extension(path.extension().unwrap_or_default())
}

/// The way from `folder` to `path`, which are both canonical.
fn relative(path: &Path, folder: &Path) -> PathBuf {
    let from = |(up, ancestor)| Some(Path::new(&"../".repeat(up)).join(path.strip_prefix(ancestor).ok()?));
    folder.ancestors().enumerate().find_map(from).unwrap_or_else(|| path.to_owned())
}
