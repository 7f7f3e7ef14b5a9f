//! The binary, in a folder and an environment of its own.

use std::fs::{self, File};
use std::io::PipeWriter;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{Api, Value, assert_has, eventually, json_lines};

pub struct Dir {
    folder: Arc<TempDir>,
    pub env: Vec<(String, String)>,
    started: AtomicUsize,
}

impl Dir {
    pub fn new() -> Dir {
        let dir = Dir {
            folder: TempDir::new().unwrap().into(),
            env: Vec::new(),
            started: AtomicUsize::new(0),
        };
        let aws = [
            ("EC2_METADATA_DISABLED", "true"),
            ("ACCESS_KEY_ID", "test"),
            ("SECRET_ACCESS_KEY", "test"),
            ("REGION", "us-east-1"),
            ("ENDPOINT_URL", "http://127.0.0.1:1"),
        ];
        aws.iter()
            .fold(dir, |dir, (name, value)| {
                dir.with(&format!("AWS_{name}"), value)
            })
            .with("PATH", std::env::var("PATH").unwrap())
    }

    /// With the file `jobs`, and requests going to `api`.
    pub fn of(api: &Api, jobs: &str) -> Dir {
        let dir = Dir::new()
            .with("DRAINER_BASE_URL", &api.url)
            .with("DRAINER_RATE", "unlimited")
            .with("DRAINER_BACKOFF", "20ms");
        dir.write("jobs", jobs);
        dir
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Dir {
        self.env.push((name.into(), value.to_string()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into()
    }

    /// Every file's text, output and state included.
    pub fn everything(&self) -> String {
        let names = fs::read_dir(self.folder.path())
            .unwrap()
            .map(|entry| entry.unwrap().file_name());
        names
            .map(|name| self.read(name.to_str().unwrap()))
            .collect()
    }

    pub fn command(&self, program: impl AsRef<Path>, line: &str) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .args(shlex::split(line).unwrap())
            .current_dir(self.folder.path())
            .stdin(Stdio::null());
        command
            .env_clear()
            .envs(self.env.clone())
            .env("HOME", self.folder.path());
        command
    }

    pub fn drainer(&self, line: &str) -> Command {
        self.command(env!("CARGO_BIN_EXE_drainer"), line)
    }

    pub fn spawn(&self, command: &mut Command) -> Drainer {
        self.spawn_into(command, None)
    }

    /// Its standard output goes to `pipe`, if there is one.
    pub fn spawn_into(&self, command: &mut Command, pipe: Option<PipeWriter>) -> Drainer {
        let number = self.started.fetch_add(1, Ordering::Relaxed);
        let [out, err] = ["out", "err"].map(|stream| self.path(&format!("{number}.{stream}")));
        let file = File::create(&out).unwrap();
        let child = command
            .stdout(pipe.map_or(Stdio::from(file), Stdio::from))
            .stderr(File::create(&err).unwrap())
            .spawn()
            .unwrap();
        Drainer {
            child,
            out,
            err,
            _folder: self.folder.clone(),
        }
    }

    pub fn start(&self, line: &str) -> Drainer {
        self.spawn(&mut self.drainer(line))
    }

    /// Starts `drainer proxy`, and returns it with its host and port.
    pub fn proxy(&self, flags: &str) -> (Drainer, String) {
        let proxy = self.start(&format!("proxy --listen 127.0.0.1:0 {flags}"));
        proxy.says("listening on");
        let log = proxy.err();
        let (_, url) = log.split_once("http://").unwrap();
        let (address, _) = url.split_once('"').unwrap();
        (proxy, address.into())
    }

    #[track_caller]
    pub fn run(&self, line: &str, code: i32) -> Drainer {
        self.start(line).exits(code)
    }

    /// As `run`, into a pipe whose reader has left.
    #[track_caller]
    pub fn run_unread(&self, line: &str, code: i32) -> Drainer {
        let (_, pipe) = std::io::pipe().unwrap();
        self.spawn_into(&mut self.drainer(line), Some(pipe))
            .exits(code)
    }

    /// Asserts that the command is refused, saying `said`.
    #[track_caller]
    pub fn refuses(&self, line: &str, said: &str) {
        assert_has(&self.run(line, 2).err(), said);
    }
}

pub struct Drainer {
    child: Child,
    out: PathBuf,
    err: PathBuf,
    _folder: Arc<TempDir>,
}

impl Drainer {
    pub fn out(&self) -> String {
        fs::read_to_string(&self.out).unwrap()
    }

    pub fn err(&self) -> String {
        fs::read_to_string(&self.err).unwrap()
    }

    pub fn lines(&self) -> Vec<Value> {
        json_lines(&self.out())
    }

    #[track_caller]
    pub fn result(&self, id: &str) -> Value {
        self.lines()
            .into_iter()
            .find(|result| result["id"] == id)
            .unwrap_or_else(|| panic!("no {id} in {}", self.out()))
    }

    pub fn signal(&self, signal: Signal) -> &Drainer {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn has_succeeded(&mut self) -> bool {
        self.child
            .try_wait()
            .unwrap()
            .is_some_and(|status| status.success())
    }

    #[track_caller]
    pub fn says(&self, text: &str) {
        eventually(text, || self.err().contains(text));
    }

    #[track_caller]
    pub fn exits(mut self, code: i32) -> Drainer {
        eventually("the exit", || !self.is_running());
        assert_eq!(
            self.child.wait().unwrap().code(),
            Some(code),
            "{}",
            self.err()
        );
        self
    }

    #[track_caller]
    pub fn stop(self, code: i32) -> Drainer {
        self.signal(Signal::TERM);
        self.exits(code)
    }
}

/// Dropping it is a SIGKILL.
impl Drop for Drainer {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
