//! A queued command, and the way in which EXEC runs it.

use crate::command::Scripting::{ReadLibraries, ScriptExists, ShowScript, Stats};
use crate::command::{Call, Kind, Local, Wide};
use crate::execute::checks::{check_module, check_supported};
use crate::execute::fan_out::Split;
use crate::execute::{self, Context, across, scripts};
use crate::execute::{atomic, standalone};
use crate::keyspace::{Slot, slot_of};
use crate::resp::Reply;

pub const NOT_ALLOWED: Reply = Reply::fixed(b"-ERR Command not allowed inside a transaction\r\n");

pub struct Step {
    /// As the client sent it.
    pub original: Call,
    /// The database that is selected when it runs.
    pub db: u32,
    pub route: Route,
}

/// The calls in here are prepared.
pub enum Route {
    /// In the real transaction of its slot.
    Slot(Slot, Call),
    /// In any real transaction, as it has no keys.
    Anywhere(Call),
    /// In the real transactions of several slots.
    FanOut(Split, Call),
    /// Through its channel's slot, which keeps a client's messages in order.
    Publish(Slot, Call),
    /// By itself, once the keys have been dealt with, as neither affects the other.
    Aside,
    /// By itself, after all earlier commands and before all later ones.
    Barrier { touches_keys: bool },
    /// It is on atomic keys, so the whole transaction runs under locks.
    Atomic,
    /// It fails with this error whatever the keys hold.
    Fails(Reply),
}

impl Step {
    /// Fails if the call must abort its transaction.
    pub fn new(context: &Context, call: Call, scripts_may_change: bool) -> Result<Self, Reply> {
        if call.command.flags.no_multi {
            return Err(NOT_ALLOWED);
        }
        if !context.is_standalone() {
            check_supported(context, &call)?;
            check_module(context, call.command)?;
        }
        let route = match call.command.kind {
            _ if context.is_standalone() && standalone::meets_record(context, call.command) => {
                Route::Barrier { touches_keys: true }
            }
            kind if context.is_standalone()
                && !matches!(kind, Kind::Local(_) | Kind::Wide(Wide::PubSubQuery(_))) =>
            {
                Route::Slot(0, execute::prepare(context, call.clone())?)
            }
            // These change the connection that later commands travel on.
            Kind::Local(
                Local::Hello | Local::Auth | Local::ClientTracking | Local::ClientCaching,
            ) => Route::Barrier { touches_keys: false },
            Kind::Wide(Wide::Scripting(ScriptExists | ShowScript | Stats | ReadLibraries)) => {
                Route::Aside
            }
            Kind::Wide(Wide::Scripting(_) | Wide::ConfigSet) => {
                Route::Barrier { touches_keys: false }
            }
            Kind::Wide(wide) if wide.touches_keys() => Route::Barrier { touches_keys: true },
            Kind::Local(_) | Kind::Wide(_) => Route::Aside,
            _ if atomic::concerns(context, &call) && atomic::is_in_force(context, &call) => {
                if call.keys().any(crate::keyspace::is_reserved) {
                    return Err(execute::reserved_name_error());
                }
                Route::Atomic
            }
            _ => match execute::prepare(context, call.clone()) {
                // The prelude can be put before a script only once that has been loaded.
                Ok(prepared)
                    if scripts_may_change
                        && !prepared.spans_slots()
                        && scripts::missing_body(context, &prepared).is_some() =>
                {
                    Route::Barrier { touches_keys: true }
                }
                Ok(prepared) => Route::of_prepared(context, prepared)?,
                Err(error) if is_refusal(&error) => return Err(error),
                Err(error) => Route::Fails(error),
            },
        };
        Ok(Self { original: call, db: context.db, route })
    }

    pub fn prepared(&self) -> Option<&Call> {
        match &self.route {
            Route::Slot(_, call)
            | Route::Anywhere(call)
            | Route::FanOut(_, call)
            | Route::Publish(_, call) => Some(call),
            Route::Aside | Route::Barrier { .. } | Route::Atomic | Route::Fails(_) => None,
        }
    }

    /// The bytes that preparing has added, which for a script's prelude are thousands.
    pub fn growth(&self) -> usize {
        let prepared = self.prepared().map_or(0, |call| call.request.raw().len());
        prepared.saturating_sub(self.original.request.raw().len())
    }

    /// The database that a valid SELECT names.
    pub fn selects(&self, context: &Context) -> Option<u32> {
        (self.original.command.kind == Kind::Local(Local::Select)).then_some(())?;
        execute::names::database_numbered(context, self.original.view().integer(1)?).ok()
    }

    pub fn changes_scripts(&self) -> bool {
        matches!(self.original.command.kind, Kind::Wide(Wide::Scripting(_)))
    }
}

impl Route {
    fn of_prepared(context: &Context, call: Call) -> Result<Self, Reply> {
        Ok(match (call.command.kind, call.slot()) {
            (Kind::Publish, _) => Self::Publish(slot_of(call.view().arg(1)), call),
            (_, None) => Self::Anywhere(call),
            _ if call.fans_out() && (call.spans_slots() || call.command.flags.hides_keys) => {
                match Split::by_slot(call.command, call.view()) {
                    Ok(split) => Self::FanOut(split, call),
                    Err(error) => Self::Fails(error),
                }
            }
            (_, Some(slot)) if !call.spans_slots() => Self::Slot(slot, call),
            _ => across::check(context, &call).map(|()| Self::Barrier { touches_keys: true })?,
        })
    }
}

/// Whether an error is one that a standalone server would not give. The rest of the transaction
/// may depend on the command, so it must not run without it.
pub fn is_refusal(error: &Reply) -> bool {
    error.fault().is_some() || error.is_error_of("CROSSSLOT")
}
