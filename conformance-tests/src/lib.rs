//! The suite that any highwater backend can run on itself.
