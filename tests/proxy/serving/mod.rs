//! An ordinary single-node client uses a cluster through the proxy and cannot tell.

mod admin;
mod client_command;
mod data_types;
mod demo;
mod fan_out;
mod far_nodes;
mod protocol;
pub mod random;
mod redirects;
mod sentinel;
mod settings;
mod shared_links;
mod standalone_face;
mod stock_clients;
mod whole_keyspace;
