//! The CUDA double is as strict about captures as `cuda.h` is, and replays what it captured.

use std::ffi::c_int;
use std::thread;

use crate::case::{Case, case};
use crate::double::{CUDA, Double};

const GLOBAL: c_int = 0;
const THREAD_LOCAL: c_int = 1;
const RELAXED: c_int = 2;

pub fn cases() -> Vec<Case> {
    vec![
        case!(&CUDA, double_forbids_unsafe_calls_by_mode_and_thread),
        case!(&CUDA, double_forbids_asking_about_captured_work_in_any_mode),
        case!(&CUDA, double_wants_forks_joined_and_outside_work_left_alone),
        case!(&CUDA, double_replays_a_graph_and_faults_on_freed_memory).aborts_with("a graph was launched after"),
        case!(&CUDA, double_aborts_when_branches_of_a_graph_race).aborts_with("race for the same bytes"),
        case!(&CUDA, double_holds_a_stream_until_it_is_released),
    ]
}

fn stream(cuda: &Double) -> usize {
    unsafe { cuda.call("cuInit", (0,)) };
    cuda.make_current(0);
    unsafe { cuda.get("cuStreamCreate", |stream| (stream, 1)) }
}

fn recorded(cuda: &Double, stream: usize) -> usize {
    let event = unsafe { cuda.get("cuEventCreate", |event| (event, 2)) };
    unsafe { cuda.call("cuEventRecord", (event, stream)) };
    event
}

fn wait(cuda: &Double, waiter: usize, event: usize) -> c_int {
    unsafe { cuda.status("cuStreamWaitEvent", (waiter, event, 0)) }
}

fn byte(cuda: &Double) -> u64 {
    unsafe { cuda.get("cuMemAlloc_v2", |address| (address, 1_usize)) }
}

fn fill(cuda: &Double, stream: usize, address: u64, value: u8) {
    unsafe { cuda.call("cuMemsetD8Async", (address, value, 1_usize, stream)) }
}

fn read(cuda: &Double, address: u64) -> u8 {
    unsafe { cuda.get("cuMemcpyDtoH_v2", |value| (value, address, 1_usize)) }
}

/// What `body` gives, the status of ending the capture, and the graph.
fn capture<T>(cuda: &Double, stream: usize, mode: c_int, body: impl FnOnce() -> T) -> (T, c_int, usize) {
    unsafe { cuda.call("cuStreamBeginCapture_v2", (stream, mode)) };
    let (result, mut graph) = (body(), 0_usize);
    (result, unsafe { cuda.status("cuStreamEndCapture", (stream, &raw mut graph)) }, graph)
}

fn double_forbids_unsafe_calls_by_mode_and_thread(cuda: &Double) {
    let stream = stream(cuda);
    let event = recorded(cuda, stream);
    let query_in = |mut mode: c_int| unsafe {
        cuda.call("cuThreadExchangeStreamCaptureMode", (&raw mut mode,));
        let status = cuda.status("cuEventQuery", (event,));
        cuda.call("cuThreadExchangeStreamCaptureMode", (&raw mut mode,));
        status
    };
    for capture_mode in [GLOBAL, THREAD_LOCAL, RELAXED] {
        for thread_mode in [GLOBAL, THREAD_LOCAL, RELAXED] {
            let expected = |is_forbidden| if is_forbidden { (900, 901) } else { (0, 0) };
            let (status, end, _) = capture(cuda, stream, capture_mode, || query_in(thread_mode));
            assert_eq!((status, end), expected(capture_mode != RELAXED && thread_mode != RELAXED));
            let elsewhere = || thread::scope(|scope| scope.spawn(|| query_in(thread_mode)).join().unwrap());
            let (status, end, _) = capture(cuda, stream, capture_mode, elsewhere);
            assert_eq!((status, end), expected(capture_mode == GLOBAL && thread_mode == GLOBAL));
        }
    }
}

fn double_forbids_asking_about_captured_work_in_any_mode(cuda: &Double) {
    let stream = stream(cuda);
    let spoils = |call: &dyn Fn() -> c_int| {
        let (status, end, graph) = capture(cuda, stream, RELAXED, call);
        assert_eq!((end, graph), (901, 0));
        status
    };
    for name in ["cuStreamQuery", "cuStreamSynchronize"] {
        assert_eq!(spoils(&|| unsafe { cuda.status(name, (stream,)) }), 900);
    }
    for name in ["cuEventQuery", "cuEventSynchronize"] {
        assert_eq!(spoils(&|| unsafe { cuda.status(name, (recorded(cuda, stream),)) }), 907);
    }
    assert_eq!(spoils(&|| unsafe { cuda.status("cuCtxSynchronize", ()) }), 900);
}

fn double_wants_forks_joined_and_outside_work_left_alone(cuda: &Double) {
    let (main, side, address) = (stream(cuda), stream(cuda), byte(cuda));
    let fork = || {
        assert_eq!(wait(cuda, side, recorded(cuda, main)), 0);
        fill(cuda, side, address, 1);
    };
    assert_eq!(capture(cuda, main, GLOBAL, fork).1, 904);
    let fork_and_join = || {
        fork();
        wait(cuda, main, recorded(cuda, side))
    };
    assert_eq!(capture(cuda, main, GLOBAL, fork_and_join).1, 0);
    assert_eq!(capture(cuda, main, GLOBAL, || wait(cuda, main, recorded(cuda, side))), (905, 901, 0));
}

fn double_replays_a_graph_and_faults_on_freed_memory(cuda: &Double) {
    let (stream, address) = (stream(cuda), byte(cuda));
    fill(cuda, 0, address, 1);
    let ((), _, graph) = capture(cuda, stream, GLOBAL, || fill(cuda, stream, address, 2));
    unsafe {
        let executable: usize = cuda.get("cuGraphInstantiateWithFlags", |executable| (executable, graph, 0_u64));
        cuda.call("cuCtxSynchronize", ());
        assert_eq!(read(cuda, address), 1);
        cuda.call("cuGraphLaunch", (executable, 0_usize));
        assert_eq!(read(cuda, address), 2);
        cuda.call("cuMemFree_v2", (address,));
        cuda.call("cuGraphLaunch", (executable, 0_usize));
    }
}

fn double_aborts_when_branches_of_a_graph_race(cuda: &Double) {
    let (main, side, address) = (stream(cuda), stream(cuda), byte(cuda));
    capture(cuda, main, GLOBAL, || {
        wait(cuda, side, recorded(cuda, main));
        fill(cuda, main, address, 1);
        fill(cuda, side, address, 2);
        wait(cuda, main, recorded(cuda, side))
    });
}

fn double_holds_a_stream_until_it_is_released(cuda: &Double) {
    let (held, waiter) = (stream(cuda), stream(cuda));
    unsafe { cuda.call("double_hold", (held,)) };
    wait(cuda, waiter, recorded(cuda, held));
    assert_eq!([(); 10].map(|()| unsafe { cuda.status("cuStreamQuery", (waiter,)) }), [600; 10]);
    thread::scope(|scope| {
        scope.spawn(|| unsafe { cuda.call("double_release", (held,)) });
        unsafe { cuda.call("cuStreamSynchronize", (waiter,)) };
    });
}
