//! One device API over CUDA, Vulkan, OpenCL, ROCm and the CPU.

pub use highwater_core::*;
