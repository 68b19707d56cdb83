//! What goes wrong around the command gets one line, and leaves earlier files whole and nothing beside them.

use crate::{Folder, texts};

fn with_closed_pipe(folder: &Folder, arguments: &str) -> (Option<i32>, String) {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let (status, _, errors) = texts(folder.command(arguments).stdout(writer).output().unwrap());
    (status, errors)
}

#[test]
fn a_closed_pipe_ends_the_command_quietly_with_its_files_written() {
    let folder = Folder::new();
    folder.write("suite.csv", "m,n,k,dtype\n4,4,4,f32\n5,4,4,f32\n");
    let bench = "bench suite.csv --device cpu --rounds 1";
    let plot = format!("{bench} --plot p.svg");
    for arguments in ["matmul a.npy b.npy -o c.npy", "matmul a.npy b.npy", "devices", "--help", bench, &plot]
    {
        assert_eq!(with_closed_pipe(&folder, arguments), (Some(0), String::new()), "{arguments}");
    }
    assert_eq!(folder.load("c.npy").2, [7.0, 1.0, 16.0, 1.0]);
    assert!(String::from_utf8(folder.read("p.svg")).unwrap().contains("5x4x4"));
    assert_eq!(with_closed_pipe(&folder, "tune suite.csv --device sim:sm_80 --candidates 1").0, Some(0));
    assert_eq!(folder.path("cache/tuned").read_dir().unwrap().count(), 2);
}

#[test]
fn a_closed_pipe_does_not_hide_a_failure() {
    let folder = Folder::new();
    folder.write("suite.csv", "m,n,k,dtype\n1500,1500,1500,f64\n");
    let bench = "bench suite.csv --device cpu --json --timeout 0.000001";
    for arguments in [bench, "check 64x64x256 --target sm_80 --dtype f16 --drop-sync 0"] {
        assert_eq!(with_closed_pipe(&folder, arguments).0, Some(1), "{arguments}");
    }
}

/// Linux enforces these limits, and has files without names.
#[cfg(target_os = "linux")]
mod under_limits {
    use std::process::Command;

    use serde_json::json;

    use super::*;

    /// Runs the command after a line of the shell's, and gives its status and its standard error.
    fn after(line: &str, folder: &Folder, arguments: &str) -> (Option<i32>, String) {
        let script = format!(r#"{line}; exec "$0" {arguments}"#);
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_warploom")]).current_dir(folder.path(""));
        let (status, _, errors) = texts(shell.env("WARPLOOM_CACHE_DIR", "cache").output().unwrap());
        (status, errors)
    }

    /// No file grows past 512 bytes. A write beyond that ends the process at once, as an interrupt does.
    const INTERRUPT: &str = "ulimit -c 0; ulimit -f 1";
    /// The same write fails instead, as on a full disk.
    const FULL_DISK: &str = r#"trap "" XFSZ; ulimit -f 1"#;

    #[test]
    fn a_full_disk_or_an_interrupt_leaves_the_earlier_output_and_nothing_else() {
        let folder = Folder::new();
        folder.write("k.ptx", "// An earlier kernel.\n");
        let commands = ["matmul random:99x9 random:9x99 --device cpu", "emit 64x64x64 --target sm_80"];
        for (command, name) in commands.into_iter().zip(["b.npy", "k.ptx"]) {
            let (earlier, command) = (folder.read(name), format!("{command} -o {name}"));
            let (status, errors) = after(FULL_DISK, &folder, &command);
            assert!(status == Some(1) && errors.starts_with(&format!("error: {name}: ")), "{errors}");
            assert_eq!(after(INTERRUPT, &folder, &command).0, None);
            assert_eq!(folder.read(name), earlier);
        }
        assert_eq!(folder.path("").read_dir().unwrap().count(), 3);
    }

    #[test]
    fn a_checkpoint_too_large_to_map_is_not_replaced_but_such_a_result_is() {
        let (folder, bytes) = (Folder::new(), 1_u64 << 32);
        for (name, status) in [("w", 2), ("result", 0)] {
            let header =
                json!({name: {"dtype": "U8", "shape": [bytes], "data_offsets": [0, bytes]}}).to_string();
            let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
            folder.write_sparse("m.safetensors", &start, start.len() as u64 + bytes);
            let limit = "export RAYON_NUM_THREADS=1; ulimit -v 1000000";
            let (got, errors) = after(limit, &folder, "matmul a.npy b.npy --device cpu -o m.safetensors");
            let is_kept = folder.path("m.safetensors").metadata().unwrap().len() > bytes;
            assert_eq!((got, is_kept), (Some(status), status != 0), "{errors}");
        }
    }

    #[test]
    fn json_that_is_too_large_for_memory_is_refused_in_one_line() {
        let (folder, ones) = (Folder::new(), "1,".repeat(6 << 20));
        let header = format!(r#"{{"w": {{"dtype": "U8", "shape": [{ones}1], "data_offsets": [0, 1]}}}}"#);
        folder.write("w.st", [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0]].concat());
        folder.write("config.json", format!(r#"{{"list": [{ones}1]}}"#));
        folder.write("model.safetensors", crate::safetensors(&[("up.qweight", &[])]));
        for arguments in ["matmul w.st b.npy", "matmul a.npy .:up"] {
            let (status, errors) = after("ulimit -v 150000", &folder, arguments);
            assert!(status == Some(1) && errors.contains("no memory to parse"), "{errors}");
        }
    }

    #[test]
    fn a_full_disk_leaves_no_half_of_a_logged_line_or_of_a_tuned_plan() {
        let folder = Folder::new();
        folder.write("suite.csv", "m,n,k,dtype\n4,4,4,f32\n");
        let earlier = format!("{:499}\n", "{}");
        folder.write("log", &earlier);
        let (status, errors) = after(FULL_DISK, &folder, "bench suite.csv --device cpu --rounds 1 --log log");
        assert!(status == Some(1) && errors.starts_with("error: log: "), "{errors}");
        assert_eq!(folder.read("log"), earlier.as_bytes());

        let tune = "tune suite.csv --device sim:sm_80 --candidates 1";
        let (status, errors) = after(r#"trap "" XFSZ; ulimit -f 0"#, &folder, tune);
        assert!(status == Some(1) && errors.contains("cannot store a tuned plan"), "{errors}");
        assert_eq!(folder.path("cache/tuned").read_dir().unwrap().count(), 0);

        let (status, errors) = after("exec >/dev/full", &folder, "devices");
        assert!(status == Some(1) && errors.starts_with("error: cannot write the output"), "{errors}");
    }

    #[test]
    fn as_memory_shrinks_each_allocation_of_a_product_fails_in_turn_with_one_line() {
        let (folder, mut errors_seen) = (Folder::new(), String::new());
        let run = |mebibytes: u32, operands: &str| {
            let line = format!("export RAYON_NUM_THREADS=1; ulimit -v {}", mebibytes << 10);
            after(&line, &folder, &format!("matmul {operands}"))
        };
        let least = (8..).step_by(2).find(|&cap| run(cap, "a.npy b.npy --device cpu").0 == Some(0)).unwrap();
        for cap in (least..).step_by(2) {
            match run(cap, "random:1000x1000 random:1000x1000 --device cpu") {
                (Some(0), _) => break,
                (Some(1), errors) if errors.lines().count() == 1 => errors_seen += &errors,
                outcome => panic!("under {cap} MiB: {outcome:?}"),
            }
        }
        assert!(
            errors_seen.contains("3.8 MiB of host memory") && errors_seen.contains("scratch"),
            "{errors_seen}"
        );
        let (status, errors) = run(least + 40, "random:4096x2048 random:2048x1 --device sim:sm_80");
        assert!(status == Some(1) && errors.contains("memory to simulate"), "{errors}");
    }

    #[test]
    #[ignore = "needs lavapipe as the only Vulkan driver"]
    fn a_vulkan_device_whose_memory_runs_out_says_so() {
        let line = "export LP_NUM_THREADS=1 MALLOC_ARENA_MAX=1; ulimit -v 1900000";
        let (status, errors) =
            after(line, &Folder::new(), "matmul random:22000x1 random:1x22000 --device vulkan");
        assert!(status == Some(1) && errors.contains("too little memory"), "{errors}");
    }

    #[test]
    fn input_past_a_limit_is_refused_without_being_held_in_memory() {
        let folder = Folder::new();
        let long =
            |name: &str, start: &[u8], mebibytes: u64| folder.write_sparse(name, start, mebibytes << 20);
        long("suite.csv", b"m,n,k,dtype\n", 4096);
        long("index.json", b"{", 4096);
        long("x.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\x7f", 1);
        long("x.st", b"\xff\xff\xff\x7f\0\0\0\0{", 1);
        long("config.json", b"{", 4096);
        folder.write("model.safetensors", crate::safetensors(&[("up.qweight", &[])]));
        for (arguments, cause) in [
            ("bench suite.csv", "at most 16 MiB"),
            ("matmul index.json b.npy", "the limit is 100000000"),
            ("matmul x.npy b.npy", "the limit is 10000"),
            ("matmul x.st b.npy", "the limit is 100000000"),
            ("matmul a.npy .:up", "the limit is 16777216"),
            ("matmul random:1x1x1x1x1x1x1x1x1 b.npy", "8"),
            ("check 9000x9000x9000 --target sm_80", "too large to simulate"),
            ("check 999x8x999x999 --offsets random:999 --target sm_80", "too large to simulate"),
            (
                "matmul random:999999x999 random:999x8 --rows random:8 --device sim:sm_80",
                "too large to simulate",
            ),
            ("emit 2147483648x8x8 --target sm_80", "sizes are below"),
            (
                "matmul random:8000x1 random:1x8 --out-shape 99999x99999 --epilogue 'scatter(acc, row)' --device cpu",
                "GiB",
            ),
        ] {
            let (status, errors) = after("ulimit -v 100000", &folder, arguments);
            assert!(status == Some(1) && errors.lines().count() == 1 && errors.contains(cause), "{errors}");
        }
    }
}
