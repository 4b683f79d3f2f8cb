//! What is recorded of each API, and what a limit does to it.

use std::env;
use std::process::Command;

use cudarc::driver::CudaContext;
use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

use super::{Job, MIB, Run, doubles, unbuildable};
use crate::{highwater, needs, stdout, trials};

const JOB: &str = "HIGHWATER_TEST_RECORDED_JOB";

pub fn trials(arguments: &Arguments) -> Vec<Trial> {
    let on_doubles = trials![
        each_kind_of_cudas_memory_counts_as_the_double_counts_it,
        a_cudarc_program_has_the_doubles_peak,
        a_hip_program_has_the_doubles_peak,
        cuda_and_hip_tell_of_a_smaller_card_and_refuse_beyond_it,
        a_named_card_has_less_room_than_its_total,
        the_drivers_own_refusal_is_not_put_down_to_a_limit,
        what_a_context_takes_with_it_was_never_freed,
        a_loop_that_loads_is_no_leak,
        a_helpers_buffers_are_told_apart_by_their_callers,
        without_debug_information_functions_are_named,
    ];
    let on_vulkan = trials![
        a_divided_block_shows_what_is_bound_in_it,
        blocks_that_leak_empty_get_their_line,
        vulkans_heap_is_smaller_under_a_limit
    ];
    let on_opencl = trials![
        an_opencl_leak_gets_its_line,
        an_opencl_object_lasts_while_it_is_held,
        opencls_device_is_smaller_under_a_limit
    ];
    let all = [
        (needs::no_doubles(), on_doubles),
        (unbuildable("vulkan", "vulkan/vulkan.h"), on_vulkan),
        (unbuildable("opencl", "CL/cl.h"), on_opencl),
    ];
    all.into_iter().flat_map(|(obstacle, trials)| needs::unless(obstacle, arguments, trials)).collect()
}

/// False if this process was not started for that.
#[allow(unsafe_code)]
pub fn run_as_job() -> bool {
    if env::var_os(JOB).is_none() {
        return false;
    }
    let stream = CudaContext::new(0).unwrap().default_stream();
    let _weights = stream.alloc_zeros::<f32>(10 << 20).unwrap();
    (1..4).for_each(|tokens| drop(stream.alloc_zeros::<u8>(tokens << 22).unwrap()));
    // SAFETY: the double has that function, and is loaded already.
    let peak = unsafe {
        libloading::Library::new("libcuda.so.1").unwrap().get::<extern "C" fn() -> u64>("double_peak_bytes").unwrap()()
    };
    println!("{peak}");
    true
}

fn peaks(devices: &[Value]) -> Vec<(&str, u64)> {
    devices.iter().map(|it| (it["name"].as_str().unwrap(), it["peak_requested_bytes"].as_u64().unwrap())).collect()
}

fn each_kind_of_cudas_memory_counts_as_the_double_counts_it() {
    let job = Job::new("cuda");
    let counted = job
        .record("./job kinds")
        .ends(0, &["never freed 8.0 MiB in 1 buffer of record/cuda.c"])
        .out
        .trim()
        .parse()
        .unwrap();
    let (devices, card) = (job.devices(), "cuda:0 (CUDA test double 0)");
    let managed = format!("The managed memory of {card}");
    assert_eq!(peaks(&devices), [(card, counted), (&*managed, 6 * MIB), ("CUDA's pinned host memory", 3 * MIB)]);
    assert_eq!(job.lines(&devices[0]["holders"]), "pages 64, late 16, take 8, pitched 4, found 2");
    assert_eq!(devices.iter().map(|it| job.lines(&it["never_freed"])).collect::<String>(), "take 8");
    let replayed = Run::of(highwater(&["replay", "job.pickle"]).current_dir(&job.folder));
    replayed.ends(0, &["choose another with --index", &format!("1 {managed}")]);
}

fn a_cudarc_program_has_the_doubles_peak() {
    let job = Job::new("cuda");
    let mut command = job.command(env::current_exe().unwrap().to_str().unwrap());
    let run =
        Run::of(command.env(JOB, "1").env("LD_LIBRARY_PATH", doubles())).ends(0, &["freed all that it allocated"]);
    let devices = job.devices();
    assert_eq!((run.out.trim().parse(), peaks(&devices)[0].1), (Ok(52 * MIB), 52 * MIB));
    // That is its function or its site, by whether this was built with lines.
    assert!(devices[0]["holders"][0].to_string().contains("program::record::apis::run_as_job"), "{}", run.report);
}

fn a_hip_program_has_the_doubles_peak() {
    let job = Job::new("hip");
    let counted = job.record("./job kinds").ends(0, &["rocm:0 ("]).out.trim().parse().unwrap();
    let devices = job.devices();
    assert_eq!(Vec::from_iter(peaks(&devices).iter().map(|it| it.1)), [counted, 6 * MIB, 3 * MIB]);
    assert_eq!((counted, &*job.lines(&devices[0]["never_freed"])), (80 * MIB, "plain 60"));
}

fn cuda_and_hip_tell_of_a_smaller_card_and_refuse_beyond_it() {
    let why = "ran out of memory, and peaked at 60.0 MiB. Request 42.0 MiB at record/";
    for api in ["cuda", "hip"] {
        let job = Job::new(api);
        let run =
            job.record("--limit 100MiB ./job limited").ends(1, &[why, "passed the limit of 100.0 MiB by 2.0 MiB"]);
        assert_eq!(run.out, "40 100 100 2 2\n");
        assert_eq!(job.devices()[0]["failure"]["cause"], "limit");
    }
}

fn a_named_card_has_less_room_than_its_total() {
    let card = highwater::explain::Card::named("rtx4060").unwrap();
    let (free, total) = (card.usable_bytes() / MIB - 60, card.total_bytes / MIB);
    assert_eq!(Job::new("cuda").record("--card rtx4060 ./job limited").out, format!("{free} {total} {total} 2 2\n"));
}

fn the_drivers_own_refusal_is_not_put_down_to_a_limit() {
    let job = Job::new("cuda");
    job.record("--limit 1TiB ./job limited")
        .ends(1, &["The program held 60.0 MiB. The device had ", "was not made smaller"]);
    assert_eq!(job.devices()[0]["failure"]["cause"], "live_bytes");
}

fn what_a_context_takes_with_it_was_never_freed() {
    let job = Job::new("cuda");
    job.record("--limit 8MiB ./job abandon").ends(0, &["peaked at 6.0 MiB", "never freed 4.0 MiB"]);
}

fn a_loop_that_loads_is_no_leak() {
    let job = Job::new("cuda");
    job.record("./job load 1200").ends(0, &[]);
    assert_eq!(job.devices()[0]["trend"], "unknown");
}

fn without_debug_information_functions_are_named() {
    let job = Job::new("cuda");
    stdout(Command::new("strip").args(["--strip-debug", "job"]).current_dir(&job.folder));
    job.record("./job child").ends(0, &["100% take, 1 buffer", "debug information"]);
    stdout(Command::new("strip").arg("job").current_dir(&job.folder));
    job.record("./job child").ends(0, &["100% job+0x"]);
}

fn a_divided_block_shows_what_is_bound_in_it() {
    let job = Job::new("vulkan");
    let names = r"Name shadows 16.0 MiB, mesh\u{1b}[2J 8.0 MiB, sky 4.0 MiB";
    let words = ["peaked at 33.0 MiB in use and 83.0 MiB reserved", names, "50.0 MiB more lay empty"];
    let run = job.record("./job parts").ends(0, &words);
    assert!(!run.report.contains("VUID"));
    let [device] = &job.devices()[..] else { unreachable!() };
    assert_eq!(job.lines(&device["holders"]), "own 16, mesh 8, image 4, empty 3, alias 2");
    assert_eq!(job.lines(&device["never_freed"]), "own 16, alias 10");

    // The file serves as any other recording.
    let other = |words: &str| stdout(highwater(&Vec::from_iter(words.split(' '))).current_dir(&job.folder));
    assert!(
        run.report.contains(&Vec::from_iter(other("explain job.pickle --html job.html").split_whitespace()).join(" "))
    );
    assert!(other("replay job.pickle").contains("peak requested  33.0 MiB"));
    assert!(other("explain job.pickle job.pickle").contains("The same lines hold the same bytes"));
}

fn vulkans_heap_is_smaller_under_a_limit() {
    let why =
        "held 60.0 MiB, of which 59.0 MiB was unused space in its blocks. The request would have passed the limit";
    assert_eq!(Job::new("vulkan").record("--limit 100MiB ./job limited").ends(1, &[why]).out, "100 -2");
}

fn an_opencl_leak_gets_its_line() {
    let job = Job::new("opencl");
    let run = job.record("./job leak").ends(0, &["in main gains 1.0 MiB a round"]);
    assert_eq!(run.out, stdout(Command::new(job.folder.path().join("job")).arg("leak")));
    let device = &job.devices()[0];
    assert_eq!(
        (&device["growing"][0]["site"], &*job.lines(&device["never_freed"])),
        (&device["never_freed"][0]["site"], "leak 12")
    );
}

fn an_opencl_object_lasts_while_it_is_held() {
    let job = Job::new("opencl");
    job.record("./job holds").ends(0, &[]);
    let device = &job.devices()[0];
    assert_eq!(job.lines(&device["holders"]), "whole 8, image 4, shared 2, shared memory 1");
    assert_eq!(job.lines(&device["never_freed"]), "whole 8, shared 2");
}

fn opencls_device_is_smaller_under_a_limit() {
    let run = Job::new("opencl").record("--limit 100MiB ./job limited").ends(1, &["Request 42.0 MiB", "the last of 2"]);
    assert_eq!(run.out, "100 100 0 -61 -4");
}

fn a_helpers_buffers_are_told_apart_by_their_callers() {
    let job = Job::new("cuda");
    let line = |mark| {
        let index =
            std::fs::read_to_string(&job.source).unwrap().lines().position(|line| line.ends_with(mark)).unwrap();
        format!("from record/cuda.c:{} in main", index + 1)
    };
    let (weights, leak) = (line("// weights"), line("// leak"));
    let words =
        [format!("200.0 MiB 81% {weights}"), format!("{leak} gains 2.0 MiB a round"), format!("in take {leak}.")];
    assert!(!job.record("./job helper").ends(0, &words.each_ref().map(String::as_str)).report.contains("let go"));
}

fn blocks_that_leak_empty_get_their_line() {
    let job = Job::new("vulkan");
    job.record("./job blocks 40").ends(0, &["gains 1.0 MiB a round"]);
    assert_eq!(job.lines(&job.devices()[0]["never_freed"]), "forgotten 40");
    // An allocator's spare block is no part of the peak.
    job.record("./job blocks 1").ends(0, &["peaked at 4.0 KiB"]);
    assert_eq!(job.lines(&job.devices()[0]["never_freed"]), "forgotten 1");
}
