//! Tests of pubsub.
