//! What highwater's CUDA and ROCm backends share.
