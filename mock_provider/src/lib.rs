//! Support for running the relay on loopback: a mock provider, a load generator, and the relay as a
//! child process. The demo, the tests and the benchmarks use this crate. Servers that the demo
//! does not need are in `test_support`.
//!
//! Every call blocks. The mock provider runs on a dedicated thread.

pub mod api;
mod certificates;
mod client;
mod config;
mod load_generator;
mod provider;
mod quota;
mod recording;
mod relay_process;
mod script;
mod server_thread;
mod smtp_server;
mod smtp_stream;
mod state;
mod test_directory;
mod test_message;

pub use certificates::TestCertificates;
pub use config::{MockProviderConfig, MockTlsMode};
pub use load_generator::{LoadGenerator, LoadResult};
pub use provider::MockProvider;
pub use quota::{MockQuota, QuotaAlgorithm};
pub use recording::{ProviderRecording, RecordedExchange, RecordedMessage};
pub use relay_process::RelayProcess;
pub use script::{MockAction, MockSession, MockStage};
pub use test_directory::TestDirectory;
pub use test_message::TestMessage;

#[cfg(test)]
mod tests;
