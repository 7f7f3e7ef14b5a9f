//! `--exec`: runs the user's command for each message, with no shell in between.

use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process_group, waitpgid};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::{Attempt, Handler, Held, MaxBody, Output, Reply, Verdict};
use crate::engine::connection::Connection;
use crate::engine::event::of_job;
use crate::model::fault::Fault;
use crate::model::message::Message;
use crate::model::secrets::Secrets;
use crate::model::text::{excerpt, printable};
use crate::model::time::{from_seconds, secs};
use crate::policy::replies::advice::LONGEST_WAIT;

// From sysexits.h.
const DEAD: i32 = 65;
const UNAVAILABLE: i32 = 69;
const THROTTLED: i32 = 75;
/// The end of standard error that is logged, and searched for a reason.
const STDERR_KEPT: usize = 1 << 14;
/// How long output may stay open after the command has ended, held by a process that left its group.
const STRAGGLERS: Duration = secs(2);

pub struct Exec {
    program: String,
    arguments: Vec<String>,
    secrets: Secrets,
    max_body: MaxBody,
}

/// Ends every process that the command started, when the attempt ends in any way.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            // As a container's first process we inherit the orphans, and nobody else would bury them.
            if kill_process_group(group, Signal::KILL).is_ok() && getpid().is_init() {
                tokio::spawn(async move {
                    tokio::time::sleep(STRAGGLERS).await;
                    while let Ok(Some(_)) = waitpgid(group, WaitOptions::NOHANG) {}
                });
            }
        }
    }
}

/// The end of a command's standard error, which is logged however its attempt ends.
struct Stderr<'a> {
    attempt: &'a Attempt,
    secrets: &'a Secrets,
    end: Vec<u8>,
    has_succeeded: bool,
}

impl Stderr<'_> {
    /// With those that the proxy has used for it.
    fn secrets(&self) -> Secrets {
        let mut secrets = self.secrets.clone();
        self.attempt
            .proxy
            .iter()
            .for_each(|access| secrets.add_all(&access.secrets.lock()));
        secrets
    }

    fn text(&self) -> String {
        let secrets = self.secrets();
        let text = secrets.scrub(String::from_utf8_lossy(&self.end).into());
        if self.end.len() < STDERR_KEPT {
            return text;
        }
        // The cut may have left the end of a secret at the start.
        format!("…{}", &text[text.ceil_char_boundary(secrets.overlap())..])
    }
}

impl Drop for Stderr<'_> {
    fn drop(&mut self) {
        let text = self
            .text()
            .trim_end()
            .lines()
            .map(printable)
            .collect::<Vec<_>>()
            .join("\n");
        let job = self.attempt.job().about();
        match self.has_succeeded {
            _ if text.is_empty() => {}
            true => of_job!(info, job, "standard error: {text}"),
            false => of_job!(warn, job, "standard error: {text}"),
        }
    }
}

impl Exec {
    pub fn new(command: &str, max_body: MaxBody, mut secrets: Secrets) -> Result<Exec> {
        secrets.add_environment();
        let mut words = shlex::split(command)
            .context("--exec has a quote that never closes")?
            .into_iter();
        let program = words.next().context("--exec is empty")?;
        let arguments = words.collect::<Vec<_>>();
        let hint = "hint: there is no shell; for pipes and variables, write --exec \"sh -c '…'\"";
        which::which(&program).map_err(|_| {
            anyhow!(
                "--exec: `{}` is not a program here\n{hint}",
                printable(&program)
            )
        })?;
        Ok(Exec {
            program,
            arguments,
            secrets,
            max_body,
        })
    }

    async fn run(&self, attempt: &Attempt) -> io::Result<Reply> {
        let Held {
            message,
            id,
            stamp,
            tenant,
            ..
        } = attempt.job();
        let mut command = Command::new(&self.program);
        command
            .args(&self.arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
            .env("DRAINER_JOB_ID", id.replace('\0', ""))
            .env("DRAINER_JOB_KEY", stamp.idempotency_key());
        command.env(
            "DRAINER_JOB_ATTEMPT",
            (stamp.history.attempts + 1).to_string(),
        );
        match tenant {
            Some(tenant) => command.env("DRAINER_JOB_TENANT", tenant.as_str()),
            None => command.env_remove("DRAINER_JOB_TENANT"),
        };
        if let Some(access) = &attempt.proxy {
            command.env("DRAINER_PROXY_URL", &access.url);
            // A company's HTTP proxy cannot reach this machine's loopback.
            let others = env::var("no_proxy")
                .or(env::var("NO_PROXY"))
                .unwrap_or_default();
            let direct = if others == "*" {
                others
            } else {
                format!("127.0.0.1,{others}")
            };
            command.env("no_proxy", &direct).env("NO_PROXY", &direct);
        }
        let mut child = command.process_group(0).spawn()?;
        let group = Group(child.id().and_then(|id| Pid::from_raw(id.cast_signed())));
        let (Some(mut stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(io::Error::other("it has no pipes"));
        };

        let mut out = Vec::new();
        let mut err = Stderr {
            attempt,
            secrets: &self.secrets,
            end: Vec::new(),
            has_succeeded: false,
        };
        let mut status = None;
        let ended = tokio::sync::Notify::new();
        let feed = async move {
            // A command need not read its input.
            _ = stdin.write_all(message.body.as_bytes()).await;
        };
        let wait = async {
            status = Some(child.wait().await);
            drop(group);
            ended.notify_one();
        };
        let most = self.max_body.bytes + self.secrets.overlap();
        tokio::select! {
            _ = async { tokio::join!(feed, wait, read_start(stdout, &mut out, most), read_end(stderr, &mut err.end)) } => {}
            () = async { ended.notified().await; tokio::time::sleep(STRAGGLERS).await } => {}
        }
        let status = status.unwrap_or_else(|| Err(io::Error::other("it has no exit status")))?;
        let mut output = Output::of_bytes(None, &out, self.max_body.bytes, &err.secrets());
        output.body = output
            .body
            .map(|body| body.strip_suffix('\n').map(String::from).unwrap_or(body));
        err.has_succeeded = status.success();
        let stderr = err.text();
        let verdict = match verdict(status, output.body.as_deref(), &stderr) {
            Verdict::Done => Verdict::of_output(&output, self.max_body),
            failed => failed,
        };
        Ok(Reply {
            output,
            ..verdict.into()
        })
    }
}

fn verdict(status: ExitStatus, stdout: Option<&str>, stderr: &str) -> Verdict {
    let last_words = stderr.lines().rfind(|line| !line.trim().is_empty());
    let cause = last_words
        .into_iter()
        .fold(status.to_string(), |cause, words| {
            cause + ": " + &excerpt(words.trim(), 200)
        });
    match status.code() {
        Some(0) => Verdict::Done,
        Some(DEAD) => Verdict::failed(Fault::Hopeless, cause),
        Some(UNAVAILABLE) => Verdict::failed(Fault::Unavailable, cause),
        Some(THROTTLED) => {
            let advice = stdout.and_then(|seconds| from_seconds(seconds.trim().parse().ok()?));
            Verdict::Throttled {
                advice: advice.map(|wait| wait.min(LONGEST_WAIT)),
                cause: cause.into(),
            }
        }
        _ => Verdict::failed(Fault::Retry, cause),
    }
}

/// Keeps the first `most` bytes. The rest is read too, or the command would block.
async fn read_start(
    mut pipe: impl AsyncRead + Unpin,
    kept: &mut Vec<u8>,
    most: usize,
) -> io::Result<()> {
    (&mut pipe).take(most as u64).read_to_end(kept).await?;
    tokio::io::copy(&mut pipe, &mut tokio::io::sink())
        .await
        .map(drop)
}

async fn read_end(mut pipe: impl AsyncRead + Unpin, kept: &mut Vec<u8>) -> io::Result<()> {
    while (&mut pipe)
        .take(STDERR_KEPT as u64)
        .read_to_end(kept)
        .await?
        > 0
    {
        kept.drain(..kept.len().saturating_sub(STDERR_KEPT));
    }
    Ok(())
}

#[async_trait]
impl Handler for Exec {
    fn describe(&self, messages: &[Message]) -> String {
        format!(
            "{}, with on its standard input:\n  {}",
            printable(&self.program),
            printable(&messages[0].body)
        )
    }

    async fn attempt(&self, attempt: &Attempt, _: Connection) -> Reply {
        let unstarted = |error| {
            Verdict::failed(
                Fault::Unavailable,
                format!("cannot run the command: {error}"),
            )
            .into()
        };
        self.run(attempt).await.unwrap_or_else(unstarted)
    }
}
