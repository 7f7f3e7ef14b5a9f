//! Whether the drain loop is turning, told over an abstract Unix socket, which needs no file system.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::meter::Meter;
use crate::time::{Time, secs};

pub const DEFAULT_NAME: &str = "drainer";
/// The loop turns every second, even when idle.
const STALLED_AFTER: Duration = secs(30);
const PATIENCE: Duration = secs(3);
const ALIVE: u8 = b'1';

fn address(name: &str) -> String {
    format!("\0{name}")
}

pub fn listen(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind(address(name))
}

/// Answers on the worker's own thread, so that a frozen worker gives no answer.
pub async fn serve(listener: UnixListener, meter: Meter) {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(secs(1)).await;
            continue;
        };
        let turned_at = meter.figures().gauges.at;
        // Before its first turn a worker is waiting for AWS or the app, and an outage is not ill health.
        let is_alive = turned_at == Time(0) || meter.clock.now() - turned_at < STALLED_AFTER;
        _ = stream.write_u8(if is_alive { ALIVE } else { b'0' }).await;
    }
}

pub async fn ask(name: &str) -> Result<()> {
    let answer = async {
        UnixStream::connect(address(name))
            .await
            .context("no worker is running here")?
            .read_u8()
            .await
            .context("the worker hung up")
    };
    match tokio::time::timeout(PATIENCE, answer).await {
        Ok(Ok(ALIVE)) => Ok(()),
        Ok(Ok(_)) => bail!("the worker's loop has stalled"),
        Ok(Err(error)) => Err(error),
        Err(_) => bail!("the worker does not answer"),
    }
}
