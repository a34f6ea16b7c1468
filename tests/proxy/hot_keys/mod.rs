//! Tests of hot keys.
