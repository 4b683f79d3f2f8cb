//! The backend on the machine's first Vulkan device, through its public interface.
#![allow(unsafe_code, clippy::unwrap_used, clippy::panic)]
#![allow(clippy::undocumented_unsafe_blocks, reason = "these play a user of ash, checked by the validation layer")]

mod adoption;
mod copies;
mod discovery;
mod options;
mod pauses;
mod submit;
mod user;
mod validation;

use std::process::{Command, ExitCode, Output};

use highwater_backend_vulkan::discover;
use highwater_backend_vulkan::interop::{Options, configure};
use highwater_core::{Device, backend};
use libtest_mimic::{Arguments, Completion, Trial};

/// Names the function that this program runs in place of the tests.
const CHILD: &str = "HIGHWATER_VULKAN_TEST_CHILD";

macro_rules! named {
    ($($module:ident::{$($test:ident),* $(,)?}),* $(,)?) => {
        [$($((concat!(stringify!($module), "::", stringify!($test)), $module::$test as fn(Device))),*),*]
    };
}

/// A device of its own, not yet open, so that tests share no queue.
fn fresh_device() -> Device {
    backend::open("vulkan:0", discover().unwrap().remove(0))
}

fn child(name: &str, environment: &[(&str, &str)]) -> Output {
    Command::new(std::env::current_exe().unwrap()).env(CHILD, name).envs(environment.iter().copied()).output().unwrap()
}

fn main() -> ExitCode {
    match std::env::var(CHILD).as_deref() {
        Ok("discover") => discovery::print_reason(),
        Ok("cap") => discovery::print_cap(),
        Ok("null") => discovery::check_null_device(),
        Ok(mistake) => validation::make(mistake),
        Err(_) => {
            let arguments = Arguments::from_args();
            return libtest_mimic::run(&arguments, trials(&arguments)).exit_code();
        }
    }
    ExitCode::SUCCESS
}

fn trials(arguments: &Arguments) -> Vec<Trial> {
    let direct_and_staged = named![
        copies::{slices_cross_chunk_edges_at_odd_offsets, fills_reach_every_offset_and_length},
        copies::{queued_work_outnumbers_the_command_buffers, threads_share_the_staging_memory},
        copies::{pinned_buffers_make_a_round_trip_at_offsets},
        submit::{users_work_runs_between_ours, waits_cover_users_work, a_turn_with_no_submission_hangs_nothing},
        submit::{a_panic_gives_the_queue_back, the_holder_may_allocate_copy_and_drop},
        submit::{other_threads_wait_their_turn_but_record_events_at_once},
        submit::{another_thread_may_trim_what_the_holder_dropped, another_stream_may_reuse_what_the_holder_dropped},
        pauses::{the_holder_does_not_wait_for_a_pause_that_waits_for_it},
        pauses::{the_holder_does_not_wait_for_a_copy_that_waits_for_it},
        pauses::{the_holder_may_allocate_while_another_thread_fences_the_whole_device},
        pauses::{turns_pressure_pauses_and_resumes_on_many_threads_end},
    ];
    let once = named![
        submit::{a_turn_inside_a_turn_is_refused},
        discovery::{the_attributes_that_every_driver_has_are_answered, no_driver_is_a_reason},
        discovery::{the_environment_sets_the_size_cap},
        options::{what_is_asked_for_can_be_used, everything_unsupported_is_named, an_open_device_is_not_configured},
        options::{buffers_have_addresses_where_the_device_does},
        adoption::{a_device_is_used_and_left_alive, a_buffer_is_external_and_left_alive, bad_handles_are_refused},
    ];
    let with_budget = named![discovery::{the_budget_is_the_drivers_own_figure}];
    let with_radv = named![discovery::{radvs_null_device_has_no_total}];
    let with_layer = named![validation::{a_misuse_ends_the_process, a_hazard_between_submissions_ends_the_process}];

    let found = discover().map(|mut apis| backend::open("vulkan:0", apis.remove(0)));
    let no_driver = found.as_ref().err().map(ToString::to_string);
    let lacks = |is_there: bool, reason: &str| no_driver.clone().or((!is_there).then(|| reason.to_owned()));
    let has_budget = found.as_ref().is_ok_and(|device| device.available_global_memory().is_some());
    let no_budget = lacks(has_budget, "the driver lacks VK_EXT_memory_budget");
    let no_radv = lacks(discovery::has_null_device(), "no RADV with a null device is installed");
    let wants_layer = std::env::var("VK_INSTANCE_LAYERS").is_ok_and(|layers| layers.contains("validation"));
    let no_layer = lacks(wants_layer, "validation is off: source .ci/steps/vulkan-env");

    let is_required =
        std::env::var("HIGHWATER_REQUIRE").is_ok_and(|all| all.split(',').any(|one| one.trim() == "vulkan"));
    let is_forced = arguments.ignored || arguments.include_ignored;
    let must_run = is_forced || (is_required && no_driver.is_some());
    let trial = |(name, test): (&str, fn(Device)), stages: bool, skip: &Option<String>| {
        let name = if stages { format!("{name}::staged") } else { name.to_owned() };
        // cargo-nextest learns of a skip only from the list, and only a skip at run time shows a reason.
        let is_ignored = skip.is_some() && (is_forced || (arguments.list && !must_run));
        let skip = skip.clone();
        let run = move || match skip {
            Some(reason) if must_run => Err(reason.into()),
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None => {
                let device = fresh_device();
                if stages {
                    unsafe { configure(&device, &Options::new().always_stage()) }?;
                }
                test(device.clone());
                device.take_drop_error().map_or(Ok(Completion::Completed), |error| Err(error.into()))
            }
        };
        Trial::ignorable_test(name, run).with_ignored_flag(is_ignored)
    };
    let mut trials =
        Vec::from_iter(direct_and_staged.into_iter().chain(once).map(|test| trial(test, false, &no_driver)));
    trials.extend(direct_and_staged.map(|test| trial(test, true, &no_driver)));
    trials.extend(with_budget.map(|test| trial(test, false, &no_budget)));
    trials.extend(with_radv.map(|test| trial(test, false, &no_radv)));
    trials.extend(with_layer.map(|test| trial(test, false, &no_layer)));
    trials
}
