//! The web console, `/metrics` and `/healthz`, tested over HTTP, in a browser and with Prometheus
//! tools.

mod access;
mod browser;
mod chromium;
mod console_client;
mod fixtures;
mod metrics;
mod overview;
mod workflows;
