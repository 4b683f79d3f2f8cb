//! The OpenCL backend of highwater.
