//! Tests of life cycle.
