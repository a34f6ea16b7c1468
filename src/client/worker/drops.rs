//! Why the proxy ends a client's connection.

#[derive(Clone, Copy)]
pub enum DropReason {
    Idle,
    Unauthenticated,
    Stalled,
    SlowSubscriber,
    QueryLimit,
    Protocol,
    Http,
    Revoked,
    MissedMessages,
}

impl DropReason {
    pub const ALL: [Self; 9] = [
        Self::Idle,
        Self::Unauthenticated,
        Self::Stalled,
        Self::SlowSubscriber,
        Self::QueryLimit,
        Self::Protocol,
        Self::Http,
        Self::Revoked,
        Self::MissedMessages,
    ];

    /// Its label in the metrics, and its explanation in the log.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::Idle => ("idle", "it was idle for clients.idle_timeout"),
            Self::Unauthenticated => ("unauthenticated", "it did not authenticate in time"),
            Self::Stalled => (
                "stalled",
                "it left its replies unread for clients.stall_timeout, or while clients.memory_limit was used up",
            ),
            Self::SlowSubscriber => {
                ("slow_subscriber", "its unread messages reached clients.buffer_limit")
            }
            Self::QueryLimit => (
                "query_limit",
                "while blocked it sent clients.query_limit bytes, or more than clients.memory_limit had room for",
            ),
            Self::Protocol => ("protocol", "it sent a malformed request"),
            Self::Http => ("http", "it sent an HTTP request to the data port"),
            Self::Revoked => ("revoked", "the cluster no longer accepts its credentials"),
            Self::MissedMessages => ("missed_messages", "it may have missed a message or an event"),
        }
    }
}
