//! Finding functions by name, and saying which we lack.

use std::ffi::c_char;

use crate::ffi::{In, Out};
use crate::model::{Model, count_call};
use crate::status::*;
use crate::{calls, from_header, system};

from_header! { i32;
    FOUND = 0 as CU_GET_PROC_ADDRESS_SUCCESS,
    MISSING = 1 as CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND,
}

/// NVIDIA's libraries, by the start of their files' names.
const LIBRARIES: [&str; 4] = ["libcu", "libnv", "libnccl", "libnpp"];
/// The compilers work without a driver, and a profiler that fails changes no memory.
const INDEPENDENT: [&str; 3] = ["libnvrtc", "libnvJitLink", "libcupti"];

/// Fails, and has a virtual card's report name the call.
pub fn lack(call: &str) -> Outcome {
    count_call(call).map(|()| Model::lock().machine.log(|| format!("lacks {call}"))).and(Err(NOT_SUPPORTED))
}

/// Defines functions that are there to be found, and fail when they are called.
#[macro_export]
macro_rules! lacks {
    ($($name:ident)*) => { $crate::calls! { $(fn $name() { $crate::driver::lookup::lack(CALL) })* } };
}

// PyTorch insists on finding the first three, and cudarc's programs would panic without a word for the report.
lacks! {
    cuMemsetD32Async cuStreamWriteValue32 cuStreamWriteValue32_v2
    cuMemAllocFromPoolAsync cuMemPoolCreate cuDeviceGetDefaultMemPool cuDeviceGetMemPool
    cuMemHostGetDevicePointer_v2 cuMemcpy2D_v2 cuMemcpy2DAsync_v2 cuArrayCreate_v2
    cuLaunchHostFunc cuModuleGetGlobal_v2 cuLinkCreate_v2 cuLibraryLoadData cuImportExternalMemory
    cuOccupancyMaxPotentialBlockSize cuOccupancyMaxActiveClusters
}

calls!(
    /// We have one version of each function, and give that whichever is asked for.
    fn cuGetProcAddress_v2(name: In<c_char>, function: Out<usize>, _: i32, _: u64, result: Out<i32>) {
        let name = name.text()?;
        let mut addresses =
            ["_v4", "_v3", "_v2", ""].into_iter().map(|suffix| system::own_function(&[name, suffix].concat()));
        let address = addresses.find(|&address| address != 0);
        result.offer(address.map_or(MISSING, |_| FOUND));
        function.set(address.unwrap_or(0))
    }

    /// NVIDIA's own runtime, and so each of its libraries, starts by asking for tables that no header describes. The call
    /// that we lack is then the one by which the program entered that library.
    fn cuGetExportTable(table: Out<usize>) {
        table.offer(0);
        let callers = system::callers();
        let mut outside = callers.iter().skip_while(|(file, _)| file.starts_with("libcuda.so")).peekable();
        let first = outside.peek().map_or("an unknown caller", |(file, _)| file);
        let theirs = outside.take_while(|(file, _)| LIBRARIES.iter().any(|start| file.starts_with(start)));
        match theirs.last() {
            _ if INDEPENDENT.iter().any(|start| first.starts_with(start)) => Err(NOT_SUPPORTED),
            Some((_, Some(function))) => lack(function),
            Some((file, None)) => lack(&format!("a function of {file}")),
            None => lack(&format!("the copy of CUDA's runtime that is built into {first}")),
        }
    }

    /// highwater's Python package calls this before PyTorch starts CUDA.
    fn highwater_card_attend() {
        Model::lock().machine.is_attended = true;
        Ok(())
    }

    /// And this in a process whose ending matters, even if it never uses a card.
    fn highwater_card_follow() {
        Model::lock().machine.follow();
        Ok(())
    }
);
