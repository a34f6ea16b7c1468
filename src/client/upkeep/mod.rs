//! A worker's background checks of its clients.

mod overload;
mod rights;
mod sweep;

use std::rc::Rc;

use tokio::task::spawn_local;

use super::registry::Registry;

pub fn start(registry: &Rc<Registry>) {
    spawn_local(sweep::keep_sweeping(registry.clone()));
    spawn_local(overload::keep_making_room(registry.clone()));
    spawn_local(rights::keep_verifying_users(registry.clone()));
    spawn_local(rights::keep_checking_subscribers(registry.clone()));
}
