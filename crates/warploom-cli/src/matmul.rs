//! `warploom matmul`.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use warploom::files::Destination;
use warploom::{DType, Device, Matmul, Result, Tensor};

use crate::failure::{Failure, Outcome};
use crate::flags::ProductFlags;
use crate::operand::Source;
use crate::print;

#[derive(Args)]
pub(crate) struct Multiply {
    /// x.npy, arrays.npz:NAME, model.safetensors:NAME, model.safetensors.index.json:NAME or random:[Bx]MxK
    a: Source,
    /// The same for B, which is KxN
    b: Source,
    /// Writes the result to a .npy or .safetensors file, instead of printing it
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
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
        let destination = self.output.map(Destination::create).transpose().map_err(Failure::of_argument)?;
        let mut product = self.product.open(&self.a, &self.b)?;
        let (dtype, k) = (product.dtype(), product.k()?);
        let planned = product.planned()?;
        let (shape, out_dtype) = (planned.output_shape()?, planned.output_dtype());
        let device = match dtype {
            DType::I64 if self.device.trim().eq_ignore_ascii_case("auto") => Device::cpu(),
            _ => Device::open(&self.device).map_err(Failure::of_argument)?,
        };
        if device.to_string().starts_with("sim:") {
            planned.fits_simulator()?;
        }
        let mut result = Tensor::zeros(&device, out_dtype, &shape)
            .map_err(|error| Failure::Failed(format!("the result is {out_dtype} {shape:?}: {error}")))?;

        let matmul = product.load(&device, self.seed)?;
        let plan = matmul.prepare()?.plan();
        let time = best_time(&device, &matmul, &mut result)?;
        let accuracy = self.check.then(|| matmul.check(&result)).transpose()?;
        // The file comes before the report, whose reader may go away.
        let is_printed = destination.map(|file| file.write(&result)).transpose()?.is_none();

        let operations = 2.0 * k as f64 * shape.iter().map(|&size| size as f64).product::<f64>();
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
        writeln!(out, "result  {out_dtype} {shape:?}")?;
        if is_printed {
            writeln!(out, "{}", print::array(result.view())?)?;
        }
        Ok(())
    }
}

/// A first run pays for page faults and idle clocks, so a short product runs again and the best time counts.
fn best_time(device: &Device, matmul: &Matmul, result: &mut Tensor) -> Result<Duration> {
    const BUDGET: Duration = Duration::from_millis(200);
    let most_runs = if device.info().is_software { 1 } else { 10 };
    let mut times = Vec::new();
    while times.len() < most_runs && times.iter().sum::<Duration>() < BUDGET {
        times.push(device.time(|| matmul.run_into(&mut *result))?);
    }
    Ok(times.into_iter().min().unwrap_or_default())
}
