//! The CUDA backend of highwater.
