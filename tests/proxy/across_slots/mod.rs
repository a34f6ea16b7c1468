//! Tests of across slots.
