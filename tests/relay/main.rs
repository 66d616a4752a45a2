//! End-to-end tests that run the real binary between an SMTP client and the mock provider.

mod admin;
mod architecture;
mod clients;
mod containers;
mod demo;
mod faults;
mod harness;
mod health;
mod history;
mod https;
mod listeners;
mod messages;
mod pacing;
mod pickup;
mod policy;
mod provider_edge_cases;
mod redis_limiter;
mod refusals;
mod routing;
mod sending;
mod sendmail;
mod setup;
mod systemd;
mod web;
mod webhook;
