//! A recorded program runs as it does alone, whatever it does and whatever happens to the collector.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use rustix::process::{Pid, Resource, Rlimit, Signal, geteuid, kill_process, prlimit};

use super::{Job, MIB, Run, doubles};
use crate::{complaint, eventually, needs, trials};

pub fn trials(arguments: &Arguments) -> Vec<Trial> {
    let on_doubles = trials![
        threads_and_forks_lose_no_event_and_a_child_gets_its_own_file,
        a_killed_program_that_closed_its_files_is_recorded_whole,
        sigterm_reaches_the_program_and_leaves_a_recording,
        the_program_outlives_a_collector_that_is_killed,
        the_program_goes_on_while_the_collector_is_stopped,
        a_file_that_cannot_be_written_costs_only_the_file,
        a_child_that_outlives_its_launcher_is_followed,
        a_cancelled_thread_and_a_coroutines_stack_do_no_harm,
        a_signal_to_the_group_comes_once,
        an_earlier_signal_to_our_idle_child_does_not_swallow_a_later_one,
        each_plugin_reaches_its_own_runtime,
        a_plugin_reaches_its_runtime_by_a_tail_call_or_a_weak_reference,
        a_loader_may_give_a_variable_or_a_function_the_drivers_name,
        a_loader_with_no_start_up_code_may_have_such_a_variable_too,
    ];
    let anywhere = trials![
        names_lead_where_they_did,
        a_library_may_be_loaded_below_its_link_address,
        a_lookup_does_not_wait_for_a_thread_that_lists_the_libraries,
        a_static_program_is_not_said_to_use_nothing,
        an_ignored_sigchld_and_a_script_with_no_first_line_work,
        a_program_that_may_be_run_but_not_read_works,
        the_program_ignores_the_signals_that_it_would_alone,
        an_output_never_replaces_the_programs_own_files,
    ];
    needs::unless(needs::no_doubles(), arguments, on_doubles).into_iter().chain(anywhere).collect()
}

fn shell(job: &Job, script: &str) -> Run {
    Run::of(job.command("sh -c").arg(script))
}

fn threads_and_forks_lose_no_event_and_a_child_gets_its_own_file() {
    let job = Job::new("cuda");
    job.record("./job crowd").ends(0, &["in 160000 events", "peaked at 10.0 MiB"]);
    let names = fs::read_dir(&job.folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let files = Vec::from_iter(names.filter(|name| name.ends_with(".pickle")));
    let mut events = Vec::from_iter(files.iter().map(|file| job.devices_of(file)[0]["events"].as_u64().unwrap()));
    events.sort_unstable();
    assert_eq!(events, [1, 160_000]);
}

fn a_killed_program_that_closed_its_files_is_recorded_whole() {
    let job = Job::new("cuda");
    job.record("./job crash").ends(137, &["was ended by SIGKILL", "no chance to clean up, and still held 4.0 MiB"]);
    assert_eq!(job.lines(&job.devices()[0]["holders"]), "take 4");
}

/// The collector, once the program has allocated and waits for a line.
fn waiting(job: &Job) -> (Child, BufReader<ChildStdout>) {
    let mut command = job.command("./job wait");
    command.env("TMPDIR", job.folder.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut collector = command.spawn().unwrap();
    let mut out = BufReader::new(collector.stdout.take().unwrap());
    out.read_line(&mut String::new()).unwrap();
    (collector, out)
}

fn sigterm_reaches_the_program_and_leaves_a_recording() {
    let job = Job::new("cuda");
    let (mut collector, _out) = waiting(&job);
    let _input = collector.stdin.take();
    kill_process(Pid::from_child(&collector), Signal::TERM).unwrap();
    let output = collector.wait_with_output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("job was ended by SIGTERM"));
    assert_eq!((output.status.signal(), &job.devices()[0]["peak_requested_bytes"]), (Some(15), &(4 * MIB).into()));
}

/// The collector is sent `signal`, and the program then fills its ring.
fn left_alone(job: &Job, signal: Signal) -> Child {
    let (mut collector, out) = waiting(job);
    kill_process(Pid::from_child(&collector), signal).unwrap();
    collector.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert_eq!(out.lines().next().unwrap().unwrap(), "done");
    collector
}

fn the_program_outlives_a_collector_that_is_killed() {
    assert_eq!(left_alone(&Job::new("cuda"), Signal::KILL).wait().unwrap().signal(), Some(9));
}

fn the_program_goes_on_while_the_collector_is_stopped() {
    let (job, mut report) = (Job::new("cuda"), String::new());
    let mut collector = left_alone(&job, Signal::STOP);
    kill_process(Pid::from_child(&collector), Signal::CONT).unwrap();
    collector.stderr.take().unwrap().read_to_string(&mut report).unwrap();
    assert!(collector.wait().unwrap().success() && report.contains("went on after this recording stops"), "{report}");
    assert!(job.devices()[0]["never_freed"].is_null());
}

fn a_file_that_cannot_be_written_costs_only_the_file() {
    let job = Job::new("cuda");
    // A limit on the collector's files stands in for a full disk. It comes before a ring is made, and then after.
    let script = "./job child; prlimit --pid $PPID --fsize=0; ./job kinds";
    let (first, second) = ("peaked at 10.0 MiB", "job could not be recorded: File too large");
    assert_eq!(shell(&job, script).ends(0, &[first, second]).out, format!("{}\n", 94 * MIB));
    let (mut collector, out) = waiting(&job);
    prlimit(Some(Pid::from_child(&collector)), Resource::Fsize, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    collector.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert_eq!(out.lines().next().unwrap().unwrap(), "done");
    let output = collector.wait_with_output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && report.contains("in 120001 events") && report.contains("could not write"),
        "{report}"
    );
}

fn a_child_that_outlives_its_launcher_is_followed() {
    shell(&Job::new("cuda"), "./job load 2500 &").ends(0, &["job (pid ", "still uses a device", "job has ended"]);
}

fn names_lead_where_they_did() {
    let job = Job::new("lookup");
    job.compile("-DLIBRARY -O0 -shared -fPIC -o libnext.so");
    job.compile("-O0 -L. -lnext -Wl,-rpath,$ORIGIN -o job");
    let run = Run::of(job.command("./job 4").env_remove("LD_LIBRARY_PATH"));
    assert_eq!(run.ends(0, &["No allocation through Vulkan, OpenCL, CUDA or HIP was seen"]).out, "5 1 1\n");
}

fn a_lookup_does_not_wait_for_a_thread_that_lists_the_libraries() {
    let job = Job::new("walker");
    job.compile("-shared -fPIC -nostartfiles -o plugin.so");
    job.record("./job ./plugin.so").ends(0, &["No allocation"]);
}

fn a_library_may_be_loaded_below_its_link_address() {
    let job = Job::new("walker");
    job.compile("-shared -fPIC -Wl,-Ttext-segment=0x4000000000000000 -o plugin.so");
    job.record("./job ./plugin.so").ends(0, &["No allocation"]);
}

fn a_static_program_is_not_said_to_use_nothing() {
    let job = Job::new("lookup");
    job.compile("-static -o job");
    let run = job.record("./job 4").ends(0, &["job could not be watched, so what it used is unknown"]);
    assert!(!run.report.contains("No allocation"));
    let explained =
        Command::new(env!("CARGO_BIN_EXE_highwater")).args(["explain", "job.pickle"]).current_dir(&job.folder).output();
    assert!(String::from_utf8_lossy(&explained.unwrap().stdout).starts_with("job could not be watched"));
    shell(&job, "env -i sleep 2").ends(0, &["sleep could not be watched"]);
}

fn an_output_never_replaces_the_programs_own_files() {
    let job = Job::new("lookup");
    fs::write(job.folder.path().join("job.pickle"), "the program's input").unwrap();
    assert!(complaint(&mut job.command("./job 4")).contains("would be overwritten"));
    assert!(complaint(&mut job.command("./missing")).contains("no script or program named ./missing"));
}

fn a_cancelled_thread_and_a_coroutines_stack_do_no_harm() {
    Job::new("cuda").record("./job odd").ends(0, &["peaked at 6.0 MiB"]);
}

fn a_signal_to_the_group_comes_once() {
    let job = Job::new("cuda");
    assert_eq!(Run::of(job.command("./job signal").process_group(0)).ends(0, &[]).out, "1");
}

fn an_earlier_signal_to_our_idle_child_does_not_swallow_a_later_one() {
    let job = Job::new("cuda");
    let (mut collector, _out) = waiting(&job);
    let (_input, mark) = (collector.stdin.take(), format!(" (cat) S {} ", collector.id()));
    let idle_child = eventually(|| {
        fs::read_dir("/proc").unwrap().find_map(|entry| {
            let status = fs::read_to_string(entry.ok()?.path().join("stat")).ok()?;
            Pid::from_raw(status.split_once(&mark)?.0.parse().ok()?)
        })
    });
    kill_process(idle_child.unwrap(), Signal::TERM).unwrap();
    sleep(Duration::from_secs(3));
    kill_process(Pid::from_child(&collector), Signal::TERM).unwrap();
    assert_eq!(eventually(|| collector.try_wait().unwrap()).unwrap().signal(), Some(15));
}

fn each_plugin_reaches_its_own_runtime() {
    let job = Job::new("plugin");
    job.compile(&format!(
        "-DPLUGIN -shared -fPIC {0}/libamdhip64.so.7 -Wl,-rpath,{0} -o first.so",
        doubles().display()
    ));
    job.compile("-DRUNTIME -shared -fPIC -o libother.so");
    job.compile("-DPLUGIN -shared -fPIC -L. -lother -Wl,-rpath,$ORIGIN -o second.so");
    let run = job
        .record("./job ./first.so ./second.so ./first.so")
        .ends(0, &["peaked at 4.0 MiB", "a second copy of a driver"]);
    assert_eq!(run.out, "0 77 0 ");
}

fn a_plugin_reaches_its_runtime_by_a_tail_call_or_a_weak_reference() {
    let job = Job::new("plugin");
    for way in ["TAIL", "WEAK"] {
        let runtime = format!("-Wl,--no-as-needed {0}/libamdhip64.so.7 -Wl,-rpath,{0}", doubles().display());
        job.compile(&format!("-D{way} -O2 -shared -fPIC {runtime} -o plugin.so"));
        job.record("./job ./plugin.so").ends(0, &["peaked at 2.0 MiB"]);
    }
}

fn a_loader_may_give_a_variable_or_a_function_the_drivers_name() {
    let host = Job::new("plugin");
    let job = Job { source: host.source.with_file_name("loader.c"), ..host };
    for (loader, user) in [("VARIABLE", "*cuMemAlloc_v2"), ("FORWARDER", "cuMemAlloc_v2")] {
        job.compile(&format!("-DDRIVER -D{loader} -shared -fPIC -o libloader.so"));
        let uses = format!("-DUSER={user} -L. -lloader -Wl,-rpath,$ORIGIN");
        job.compile(&format!("{uses} -shared -fPIC -o plugin.so"));
        job.compile(&format!("{uses} -DPROGRAM -o program"));
        for words in ["./job ./plugin.so", "./program"] {
            let run = Run::of(job.command(words).env("LD_LIBRARY_PATH", doubles()));
            assert_eq!(run.ends(0, &["peaked at 2.0 MiB"]).out, "0 ");
        }
    }
}

fn a_loader_with_no_start_up_code_may_have_such_a_variable_too() {
    let host = Job::new("plugin");
    let job = Job { source: host.source.with_file_name("loader.c"), ..host };
    job.compile("-DDRIVER -DVARIABLE -shared -fPIC -nostartfiles -o libloader.so");
    job.compile("-DUSER=*cuMemAlloc_v2 -L. -lloader -Wl,-rpath,$ORIGIN -shared -fPIC -nostartfiles -o plugin.so");
    // The second load binds the variable to us afresh.
    let run = Run::of(job.command("./job ./plugin.so close ./plugin.so").env("LD_LIBRARY_PATH", doubles()));
    assert_eq!(run.ends(0, &["peaked at 4.0 MiB"]).out, "0 0 ");
}

fn an_ignored_sigchld_and_a_script_with_no_first_line_work() {
    let job = Job::new("lookup");
    let script = r#"echo 'exit $1' >script; chmod +x script; trap '' CHLD; exec "$0" record ./script 3"#;
    let mut command = Command::new("timeout");
    Run::of(command.args(["60", "bash", "-c", script, env!("CARGO_BIN_EXE_highwater")]).current_dir(&job.folder))
        .ends(3, &["status 3"]);
}

fn a_program_that_may_be_run_but_not_read_works() {
    let job = Job::new("lookup");
    let as_anyone = if geteuid().is_root() { "setpriv --bounding-set=-dac_override,-dac_read_search" } else { "" };
    let script = format!(r#"chmod 111 job; ! {as_anyone} test -r job && exec {as_anyone} "$0" record ./job 4"#);
    let run =
        Run::of(Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_highwater")]).current_dir(&job.folder));
    assert!(run.ends(0, &[]).out.starts_with("4 "));
}

fn the_program_ignores_the_signals_that_it_would_alone() {
    for trap in ["", "trap '' PIPE XFSZ CHLD HUP;"] {
        let ignored = |words: &str| {
            let script = format!("{trap} exec {words} grep SigIgn /proc/self/status");
            let run = Run::of(Command::new("bash").args(["-c", &script, env!("CARGO_BIN_EXE_highwater")]));
            // The C library keeps two signals after the standard ones for itself.
            u64::from_str_radix(run.out["SigIgn:".len()..].trim(), 16).unwrap() & 0x7fff_ffff
        };
        assert_eq!(ignored(r#""$0" record"#), ignored(""));
    }
}
