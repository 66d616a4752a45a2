//! `demo`: runs the real relay as a child process between a load generator and a mock provider. It
//! uses only loopback addresses and a temporary directory, and cleans up on exit.

mod batches;
mod burst;
mod chart;
mod environment;
mod listen;
mod stats;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::exit::CliExitCode;
use environment::DemoEnvironment;

#[derive(clap::Args)]
pub struct DemoArgs {
    /// Keep running for your own application, and print each delivered message [default: 2525, or a
    /// free port]
    #[arg(long, value_name = "PORT")]
    listen: Option<Option<u16>>,
}

pub async fn run_demo_command(DemoArgs { listen }: DemoArgs) -> Result<CliExitCode> {
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for kind in [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ] {
        let mut signal = signal(kind)?;
        let is_interrupted = is_interrupted.clone();
        tokio::spawn(async move {
            is_interrupted.store(signal.recv().await.is_some(), Ordering::Relaxed);
        });
    }
    let run_demo = move || match listen {
        Some(port) => listen::run_listen_demo(DemoEnvironment::start_services(
            port.unwrap_or_else(listen::select_listen_port),
            "smtp",
            &is_interrupted,
        )?),
        None => run_scripted_demo(&is_interrupted),
    };
    tokio::task::spawn_blocking(run_demo)
        .await?
        .map(|()| CliExitCode::Ok)
}

fn run_scripted_demo(is_interrupted: &Arc<AtomicBool>) -> Result<()> {
    let Some(smtp_duration) =
        burst::run_burst_demo(DemoEnvironment::start_services(0, "smtp", is_interrupted)?)?
    else {
        return Ok(());
    };
    batches::run_batch_demo(
        DemoEnvironment::start_services(0, "both", is_interrupted)?,
        smtp_duration,
    )
}
