//! The ROCm backend of highwater.
