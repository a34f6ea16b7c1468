//! Tests of blocking.
