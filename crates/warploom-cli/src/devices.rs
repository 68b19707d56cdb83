//! `warploom devices`.

use std::io::Write;

use clap::Args;
use warploom::{Device, DeviceInfo};

use crate::failure::{Failure, Outcome, tell};

const AMD_STANDING: &str = "The AMD back end (hip) is compiled and simulated, but has not run on hardware.";

#[derive(Args)]
pub(crate) struct Devices {
    /// Prints a JSON array, with one object for each device
    #[arg(long)]
    json: bool,
}

impl Devices {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        let (devices, best) = (Device::list(), open("auto")?.to_string());
        if self.json {
            let objects = devices.iter().map(|device| as_json(device, device.name == best)).collect();
            return Ok(writeln!(out, "{:#}", serde_json::Value::Array(objects))?);
        }
        for device in &devices {
            writeln!(out, "{:<10}{}", device.name, describe(device, device.name == best))?;
        }
        Ok(writeln!(out, "\n{AMD_STANDING}")?)
    }
}

/// Opens the device that a flag names. For `auto`, it first says why any GPU of this machine is passed over.
pub(crate) fn open(name: &str) -> Outcome<Device> {
    if is_auto(name) {
        Device::obstacles().iter().for_each(|why| tell(format_args!("note: {why}")));
    }
    Device::open(name).map_err(Failure::of_argument)
}

pub(crate) fn is_auto(name: &str) -> bool {
    name.trim().eq_ignore_ascii_case("auto")
}

fn as_json(device: &DeviceInfo, is_auto: bool) -> serde_json::Value {
    serde_json::json!({
        "name": device.name,
        "model": device.model,
        "target": device.target,
        "memory_bytes": device.memory_bytes,
        "is_software": device.is_software,
        "has_run_on_hardware": device.has_run_on_hardware,
        "is_auto": is_auto,
    })
}

pub(crate) fn describe(device: &DeviceInfo, is_auto: bool) -> String {
    let memory = device.memory_bytes.map(|bytes| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)));
    let standing = match (device.is_software, device.has_run_on_hardware) {
        (true, _) => "software driver",
        (false, true) => "tested on hardware",
        (false, false) if device.target.is_none() => "tested only in a compiler",
        (false, false) => "tested only in the simulator and a compiler",
    };
    let facts = [Some(&*device.model), device.target.as_deref(), memory.as_deref(), Some(standing)];
    let facts: Vec<_> = facts.into_iter().chain([is_auto.then_some("chosen by auto")]).flatten().collect();
    facts.join("; ")
}
