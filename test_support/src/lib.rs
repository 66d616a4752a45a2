//! Servers on loopback that only the tests and the benchmarks need: Redis, Postfix, and the mock
//! APIs that the demo does not use. The binary does not depend on this crate.

pub mod api;
mod postfix;
mod redis_process;

pub use postfix::PostfixInstance;
pub use redis_process::RedisProcess;
