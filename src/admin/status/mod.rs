//! The status of the relay and the problems that need an operator.

pub mod model;
pub mod problem_detection;
pub mod report;
