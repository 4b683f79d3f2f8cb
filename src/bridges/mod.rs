//! Working beside other crates, each behind the feature of its name: `cudarc` or `wgpu`.

#[cfg(feature = "cudarc")]
pub mod cudarc;
#[cfg(feature = "wgpu")]
pub mod wgpu;
