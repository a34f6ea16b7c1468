//! Black-box tests: the real binary in front of real servers.
//!
//! They form one test binary so that it is linked once and clusters can be reused. Set
//! `SLOTMUX_TEST_SERVER` to run them against another `redis-server` or `valkey-server`.

mod serving;
mod support;
