//! The CPU backend of highwater.
