//! The process: its threads, listeners and signals.
