//! Black-box tests: the real binary in front of real servers.
//!
//! They form one test binary so that it is linked once and clusters can be reused. Set
//! `SLOTMUX_TEST_SERVER` to run them against another `redis-server` or `valkey-server`.

mod access;
mod across_slots;
mod applications;
mod atomic;
mod blocking;
mod chaos;
mod command_names;
mod databases;
mod faults;
mod fleet;
mod following;
mod hot_keys;
mod imports;
mod layers;
mod life_cycle;
mod migrating;
mod monitoring;
mod neighbours;
mod plan;
mod pubsub;
mod released;
mod scripts;
mod serving;
mod support;
mod switching;
mod transactions;
