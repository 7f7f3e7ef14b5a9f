//! Opens and locks a state file, and runs calls on it.

use super::aftermath;
use super::damage::{self, Damaged, Look, is_damage};
use super::queue::CURSORS;
use super::schema::{APPLICATION_ID, LOADED, prepare};
use crate::files::beside;
use crate::model::text::shown;
use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rusqlite::Connection;
use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

#[derive(Clone)]
pub struct StateFile {
    db: Arc<Mutex<Connection>>,
    label: Arc<str>,
    is_in_memory: bool,
    /// Released by the system when the process ends, however it ends.
    _lock: Option<Arc<File>>,
}

impl StateFile {
    /// Opens or creates the file, for the one process that may change its jobs.
    pub fn own(path: &Path) -> Result<StateFile> {
        let lock = lock(path)?;
        let state = StateFile {
            _lock: Some(lock),
            ..StateFile::connect_to(path)?
        };
        state.with(aftermath::settle)?;
        Ok(state)
    }

    /// For trying out a load, even while a run is using the file.
    pub fn copy_to(&self, path: &Path) -> Result<()> {
        self.with(|db| {
            Ok(db
                .execute("VACUUM INTO ?1", [path.to_string_lossy()])
                .map(drop)?)
        })
    }

    /// As [`StateFile::own`], and forgets every job, even if that takes a new file.
    pub fn own_afresh(path: &Path) -> Result<StateFile> {
        let lock = lock(path)?;
        let is_ours = damage::look_at(path, APPLICATION_ID) != Look::Foreign;
        let state = match StateFile::connect_to(path)
            .and_then(|state| state.forget_jobs().map(|()| state))
        {
            Err(error) if is_ours && error.is::<Damaged>() => {
                let aside = shown(&damage::set_aside(path)?);
                tracing::warn!(
                    "the state file was damaged, and is now `{aside}`; what it knew of quotas is lost"
                );
                StateFile::connect_to(path)?
            }
            state => state?,
        };
        Ok(StateFile {
            _lock: Some(lock),
            ..state
        })
    }

    fn connect_to(path: &Path) -> Result<StateFile> {
        let label = label(path);
        // It holds every job and reply. SQLite gives its own files the same permissions, and reports any failure.
        _ = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path);
        // Before SQLite has it open, since closing another handle to it would drop SQLite's locks.
        let is_cut_short = damage::look_at(path, APPLICATION_ID) == Look::OursCutShort;
        if is_cut_short && !damage::is_whole_with_its_log(path) {
            return Err(Damaged).context(format!("cannot open {label}"));
        }
        StateFile::connect(Connection::open(path), label)
    }

    /// Opens a file that a run has made, and may still be using.
    pub fn open(path: &Path) -> Result<StateFile> {
        let label = label(path);
        ensure!(
            path.metadata()
                .is_ok_and(|file| file.is_file() && file.len() > 0),
            "{label} does not exist\nhint: `drainer run FILE` keeps its state in FILE.drainer"
        );
        StateFile::connect_to(path)
    }

    pub fn in_memory() -> Result<StateFile> {
        StateFile::connect(Connection::open_in_memory(), "the state in memory".into())
    }

    fn connect(db: rusqlite::Result<Connection>, label: String) -> Result<StateFile> {
        let db = db
            .map_err(anyhow::Error::from)
            .and_then(prepare)
            .with_context(|| format!("cannot open {label}"))?;
        Ok(StateFile {
            is_in_memory: db.path() == Some(""),
            db: Arc::new(Mutex::new(db)),
            label: label.into(),
            _lock: None,
        })
    }

    /// Runs `work` on another thread, so that a slow disk never delays a request.
    pub async fn call<T, F>(&self, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&mut Connection) -> Result<T> + Send + 'static,
    {
        // Memory is never slow, and on virtual time another thread would make the order of events vary.
        if self.is_in_memory {
            return self.with(work);
        }
        let state = self.clone();
        tokio::task::spawn_blocking(move || state.with(work)).await?
    }

    /// Forgets every job. Quotas and the last send stay, because the API remembers them too.
    fn forget_jobs(&self) -> Result<()> {
        let forget = format!(
            "BEGIN; DELETE FROM jobs; DELETE FROM pages; DELETE FROM skipped; DELETE FROM claims;
             DELETE FROM docs WHERE key IN ('{LOADED}', '{CURSORS}'); COMMIT"
        );
        self.with(|db| Ok(db.execute_batch(&forget)?))
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        work(&mut self.db.lock()).map_err(|error| match error.downcast::<rusqlite::Error>() {
            Ok(error) if is_damage(&error) => {
                anyhow::anyhow!(Damaged).context(format!("cannot use {}", self.label))
            }
            Ok(error) => anyhow::anyhow!("cannot use {}: {error}", self.label),
            Err(other) => other,
        })
    }
}

fn lock(path: &Path) -> Result<Arc<File>> {
    let label = label(path);
    // Not the database itself: closing a second handle to that would drop SQLite's own locks.
    let lock = File::create(beside(&path.canonicalize().unwrap_or(path.into()), "-lock"));
    let hint = "hint: choose a place that can be written with --state";
    let lock = lock.map_err(|error| anyhow::anyhow!("cannot create {label}: {error}\n{hint}"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!(
            "another drainer is using {label}\nhint: wait for it, or stop it; `drainer status` shows how it is going"
        ),
        locked => locked.with_context(|| format!("cannot lock {label}"))?,
    }
    Ok(Arc::new(lock))
}

fn label(path: &Path) -> String {
    format!("the state file `{}`", shown(path))
}
