//! Runs the scheduler: passes it events and executes its actions. Contains no scheduling policy.
//!
//! Everything here runs on a dedicated thread, so spool reads never block a client. Quota usage is
//! synced to disk before the final dot is sent, so a crash refills no quota. A crash duplicates at
//! most two submissions per connection.

mod address_resolver;
mod bounce;
mod clients;
mod command;
mod driver;
mod encoding_history;
mod handle;
mod queue_reader;
mod scheduler_log;
mod snapshot;
mod statistics;
mod workers;

pub use clients::DeliveryClients;
pub use command::{
    DeliveryEstimate, DriverCondition, EditRequest, EditSelector, EditSummary, EditTarget,
};
pub use driver::DriverResources;
pub use handle::DeliveryHandle;
pub use snapshot::{
    DeliverySnapshot, QueueTimeHistogram, SendRateSeries, SenderTraffic, UpstreamTraffic,
};
