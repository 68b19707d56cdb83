//! `warploom matmul`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use warploom::files::Destination;
use warploom::{DType, Device, Matmul, Result, Tensor};

use crate::failure::{Failure, Outcome, tell};
use crate::flags::ProductFlags;
use crate::operand::Source;
use crate::shape::Shape;
use crate::{devices, output, print};

#[derive(Args)]
pub(crate) struct Multiply {
    /// x.npy, arrays.npz:NAME, model.safetensors:NAME, model.gguf:NAME, a checkpoint's FOLDER:NAME or INDEX.json:NAME, or random:[Bx]MxK
    a: Source,
    /// The same for B, which is KxN; NAME may also be a checkpoint's quantised NxK layer
    b: Source,
    /// Writes the result to a .npy or .safetensors file, instead of printing it. Repeat it for further results
    #[arg(short, long, value_name = "OUT")]
    output: Vec<PathBuf>,
    /// The shape of the array that an epilogue scatters into. Repeat it for further ones [default: the product's]
    #[arg(long, value_name = "SHAPE", requires = "epilogue")]
    out_shape: Vec<Shape>,
    /// auto, cpu, cuda[:N], vulkan[:N], hip[:N] or sim:TARGET
    #[arg(long, value_name = "D", default_value = "auto")]
    device: String,
    /// Compares the result with a reference in f64, and fails if an element is outside its bound
    #[arg(long)]
    check: bool,
    /// Chooses the values of random operands
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    product: ProductFlags,
}

impl Multiply {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        // Everything that can be refused cheaply is, before any data moves.
        let files = self.output.iter().map(Destination::create).collect::<Result<Vec<_>>>();
        let files = files.map_err(Failure::of_argument)?;
        let mut product = self.product.open(&self.a, &self.b)?;
        let (dtype, terms) = (product.dtype(), product.terms()?);
        let planned = product.planned()?;
        let outputs = planned.outputs()?;
        if !files.is_empty() && files.len() != outputs.len() {
            let (results, files) = (outputs.len(), files.len());
            return Err(Failure::Usage(format!(
                "give one -o for each result; the product has {results}, not {files}"
            )));
        }
        output::expect_distinct(files.iter().map(Destination::path))?;
        let device = match dtype {
            DType::I64 if devices::is_auto(&self.device) => Device::cpu(),
            _ => devices::open(&self.device)?,
        };
        if device.to_string().starts_with("sim:") {
            planned.fits_simulator()?;
        }
        let scattered = self.product.epilogue.scattered()?;
        if self.out_shape.len() > scattered.len().max(1) {
            let (given, wanted) = (self.out_shape.len(), scattered.len());
            return Err(Failure::Usage(format!(
                "--out-shape is given for {given} scattered results, but the epilogue has {wanted}"
            )));
        }
        let mut results = Vec::new();
        for (index, output) in outputs.iter().enumerate() {
            let place =
                if scattered.is_empty() { Some(index) } else { scattered.iter().position(|&at| at == index) };
            let asked = place.and_then(|place| self.out_shape.get(place));
            let (dtype, shape) = (output.dtype(), asked.map_or(output.shape(), |shape| &shape.0));
            let refusal = |error| Failure::Failed(format!("the result is {dtype} {shape:?}: {error}"));
            results.push(Tensor::zeros(&device, dtype, shape).map_err(refusal)?);
        }

        let matmul = product.load(&device, self.seed)?;
        let plan = matmul.prepare_for_all(&results)?.plan();
        let time = best_time(&device, &matmul, &mut results)?;
        let accuracy = self.check.then(|| matmul.check_all(&results)).transpose()?;
        // The file comes before the report, whose reader may go away.
        files.into_iter().zip(&results).try_for_each(|(file, result)| file.write(result))?;
        self.output.iter().zip(&results).for_each(|(path, result)| note_if_untyped(path, result.dtype()));

        let problem = matmul.problem()?;
        let matrices = if problem.is_grouped() { 1 } else { problem.batch_count() };
        let operations =
            [terms as u64, matrices, problem.m, problem.n].map(|size| size as f64).iter().product::<f64>()
                * 2.0;
        let unit = if dtype.is_float() { "FLOP/s" } else { "OP/s" };
        writeln!(out, "device  {device} ({})", device.info().model)?;
        writeln!(
            out,
            "plan    {}",
            plan.map_or("none: the CPU has no kernels to plan".into(), |p| p.to_string())
        )?;
        writeln!(out, "time    {time:.1?}")?;
        writeln!(
            out,
            "rate    {}{unit} in {dtype}",
            print::scaled(operations / time.as_secs_f64().max(1e-9))
        )?;
        if let Some(accuracy) = accuracy {
            let (count, error, share) =
                (accuracy.checked, accuracy.max_error, 100.0 * accuracy.max_fraction_of_bound);
            writeln!(
                out,
                "check   passed on {count} elements: largest error {error:.1e}, at most {share:.0}% of the bound"
            )?;
        }
        for result in &results {
            writeln!(out, "result  {} {:?}", result.dtype(), result.shape())?;
            if self.output.is_empty() {
                writeln!(out, "{}", print::array(result.view())?)?;
            }
        }
        Ok(())
    }
}

fn note_if_untyped(path: &Path, dtype: DType) {
    let is_npy = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"));
    if is_npy && matches!(dtype, DType::BF16 | DType::E4M3 | DType::E5M2) {
        let path = path.display();
        tell(format_args!(
            "note: {path}: NumPy has no {dtype}, and loads it as bytes; write .safetensors, or give --out-dtype f32"
        ));
    }
}

/// A first run pays for page faults and idle clocks, so a short product runs again and the best time counts.
fn best_time(device: &Device, matmul: &Matmul, results: &mut [Tensor]) -> Result<Duration> {
    const BUDGET: Duration = Duration::from_millis(200);
    let most_runs = if device.info().is_software { 1 } else { 10 };
    let mut times = Vec::new();
    while times.len() < most_runs && times.iter().sum::<Duration>() < BUDGET {
        times.push(device.time(|| matmul.run_all_into(&mut *results))?);
    }
    Ok(times.into_iter().min().unwrap_or_default())
}
