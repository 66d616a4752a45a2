//! Tests of the spool.

mod bodies;
mod corruption;
mod crashes;
mod formats;
mod model;
mod runtime;
