//! All-pairs shortest paths, by squaring a matrix of distances with min in place of plus and plus in place of times.
//!
//!     cargo run --example shortest_paths [DEVICE] [NODES]

use std::error::Error;

use warploom::kernel::MinPlus;
use warploom::{DType, Device, Matmul, Tensor};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let device = match Device::open(&arguments.next().unwrap_or("auto".to_owned()))? {
        device if device.is_cpu() => Device::open("sim:sm_80")?,
        device => device,
    };
    let usual = if device.info().is_software { 75 } else { 500 };
    let nodes = arguments.next().map_or(Ok(usual), |text| text.parse())?;
    let edges = road_map(nodes);

    // Each squaring doubles the number of edges that a path may have.
    let mut paths = Tensor::from_slice(&device, &edges, [nodes, nodes])?;
    let mut longer = Tensor::zeros(&device, DType::F32, [nodes, nodes])?;
    let square = Matmul::new(&paths, &paths).accumulate(MinPlus).prepare()?;
    let squarings = nodes.next_power_of_two().ilog2();
    for _ in 0..squarings {
        square.launch(&paths, &paths, &[], &mut longer)?;
        std::mem::swap(&mut paths, &mut longer);
    }

    if paths.to_vec::<f32>()? != floyd_warshall(edges, nodes) {
        return Err("the distances differ from Floyd and Warshall's".into());
    }
    println!("{nodes} nodes in {squarings} products on {device}: every distance matches Floyd-Warshall");
    Ok(())
}

/// A few one-way roads out of each node. Whole lengths add exactly, and infinity stands for no road.
fn road_map(nodes: usize) -> Vec<f32> {
    let mut edges = vec![f32::INFINITY; nodes * nodes];
    for from in 0..nodes {
        for to in [from + 2, from * 7 + 3, from * from] {
            edges[from * nodes + to % nodes] = (1 + (from * 31 + to * 17) % 50) as f32;
        }
        edges[from * nodes + from] = 0.0;
    }
    edges
}

fn floyd_warshall(mut distances: Vec<f32>, nodes: usize) -> Vec<f32> {
    for via in 0..nodes {
        for from in 0..nodes {
            for to in 0..nodes {
                let detour = distances[from * nodes + via] + distances[via * nodes + to];
                distances[from * nodes + to] = distances[from * nodes + to].min(detour);
            }
        }
    }
    distances
}
