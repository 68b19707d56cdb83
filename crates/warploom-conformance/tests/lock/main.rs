//! `kernels.lock` holds what some thousands of products are built into, so that no kernel changes unnoticed.
//!
//!     cargo test --test lock                       checks it
//!     WARPLOOM_RENEW=1 cargo test --test lock      accepts the differences
//!     WARPLOOM_LISTINGS=DIR cargo test --test lock also writes each case's arguments and code, for `diff -r`
//!
//! A line is a [`Case`] and then its [`Outcome`]. Most cases fix a whole plan, which a renewal keeps, so a change to
//! the planner moves only their estimates. Deleting the file draws all cases anew.

mod case;
mod draw;
mod outcome;

use std::fs;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use warploom_kernel::{Argument, Program, sim};

use case::Case;
use outcome::Outcome;

const HEADER: &str = "# target\tproduct\tfixed choices\tplan, if it differs\testimate in ns\tscratch bytes\t\
                      each launch's name, blocks, cluster, and hashes of its arguments and code\n";

/// Cases whose whole listing is kept in `snapshots/`, so that a change to the builder can be read in a diff.
const SNAPSHOTS: [(&str, &str); 4] = [
    (
        "wgmma",
        "sm_90a\tlarge,1,4096,4096,4096,bf16,nt,\ttile=128x64x64,stages=4,multicast=1x1,store=tma,split=1",
    ),
    ("int4", "sm_90a\tint4,1,16,4096,4096,bf16,nt,\ttile=64x16x128,stages=4,swap=yes,split=1"),
    ("mma", "sm_80\tfused,1,512,512,512,f16,nt,bias\ttile=32x32x32,warps=2x2x1,stages=3,split=1,swap=no"),
    ("mfma", "gfx942\tmid,1,512,512,512,bf16,nt,\ttile=32x32x32,warps=2x2x1,stages=2,split=1,swap=no"),
];

fn in_crate(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Fails unless the file at `path` holds `now`, or writes it there if asked to renew.
fn hold(path: &Path, now: &str) {
    if std::env::var_os("WARPLOOM_RENEW").is_some() {
        return fs::write(path, now).unwrap();
    }
    let locked = fs::read_to_string(path).unwrap();
    let changed: Vec<_> = locked.lines().zip(now.lines()).filter(|(was, is)| was != is).collect();
    let first: String = changed.iter().take(4).map(|(was, is)| format!("- {was}\n+ {is}\n")).collect();
    assert!(
        locked.lines().eq(now.lines()),
        "{} lines of {} changed:\n{first}If that is meant, run: WARPLOOM_RENEW=1 cargo test --test lock",
        changed.len(),
        path.display()
    );
}

#[test]
fn every_product_is_built_as_the_lock_says() {
    let path = in_crate("../../kernels.lock");
    let cases: Vec<_> = match fs::read_to_string(&path) {
        Ok(locked) => locked.lines().skip(1).map(Case::parse).collect(),
        Err(_) => draw::all(),
    };
    let listings = std::env::var_os("WARPLOOM_LISTINGS").map(PathBuf::from);
    listings.iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    let line = |(index, case): (usize, &Case)| {
        let outcome = Outcome::of(case);
        if let Some(folder) = &listings {
            fs::write(folder.join(format!("line-{}.txt", index + 2)), outcome.listing()).unwrap();
        }
        format!("{case}\t{}\n", outcome.summary())
    };
    let lines: String = cases.par_iter().enumerate().map(line).collect();
    let refused = lines.lines().filter(|line| line.ends_with("refused")).count();
    assert!(cases.len() - refused > 3000, "{refused} of {} cases are refused. Draw them anew.", cases.len());
    hold(&path, &format!("{HEADER}{lines}"));
}

#[test]
fn the_snapshots_show_the_kernels_that_are_built() {
    for (name, case) in SNAPSHOTS {
        let outcome = Outcome::of(&Case::parse(case));
        assert!(outcome.built.is_ok(), "{}", outcome.listing());
        hold(&in_crate(&format!("tests/lock/snapshots/{name}.txt")), &outcome.listing());
    }
}

/// Whether the line of the first snapshot's case changes when `change` replaces its program.
fn notices(change: impl Fn(&Program) -> Program) -> bool {
    let case = Case::parse(SNAPSHOTS[0].1);
    let mut outcome = Outcome::of(&case);
    let before = outcome.summary();
    let program = &mut outcome.built.as_mut().unwrap().program;
    *program = change(program);
    outcome.summary() != before
}

#[test]
fn the_lock_notices_a_dropped_fence() {
    assert!(!notices(Program::clone));
    assert!(notices(|program| {
        let fence = sim::sync_points(program).iter().position(|point| point.operation.contains("fence"));
        sim::without_sync(program, fence.unwrap()).unwrap()
    }));
}

#[test]
fn the_lock_notices_a_changed_argument() {
    assert!(notices(|program| {
        let mut program = program.clone();
        let number = program.launches[0].arguments.iter_mut().find_map(|argument| match argument {
            Argument::Bits(bits) => Some(bits),
            _ => None,
        });
        *number.unwrap() += 1;
        program
    }));
}
