//! Who may do what: passwords, cluster users, administration, and what the proxy lets clients see.

mod administration;
mod catalogue;
mod cluster_users;
mod deny;
mod modules;
mod password;
mod traffic;
