//! `drainer dlq list`, `dlq redrive` and `dlq drop`.

mod filter;

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use self::filter::{Filter, check_all_met, death, id, tenant};
use super::flags::{Given, ServiceFlag, TableFlags, UrgentFlag};
use super::site::Site;
use super::terminal::say;
use super::{Exit, Unfinished, drain};
use crate::aws::cloud::Cloud;
use crate::aws::dead_letters::Scan;
use crate::aws::sqs::name_of;
use crate::engine::fleet::batches::{self, Count};
use crate::engine::fleet::report;
use crate::files::state::StateFile;
use crate::model::json;
use crate::model::message::{Death, Message};
use crate::model::secrets::Secrets;
use crate::model::text::{count, excerpt, plural};

const MOST_GROUPS: usize = 50;
const EXAMPLES: usize = 3;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show dead jobs, grouped by reason, and leave them where they are
    #[command(after_help = "Example:\n  drainer dlq list --queue crm-sync --json")]
    List {
        #[command(flatten)]
        filter: Filter,
        /// Print a line of JSON for each job
        #[arg(long)]
        json: bool,
    },
    /// Send dead jobs round again, with fresh attempts
    #[command(after_help = "Example:\n  drainer dlq redrive --queue crm-sync --reason 'HTTP 500'")]
    Redrive {
        #[command(flatten)]
        filter: Filter,
        /// Give each a new Idempotency-Key, for an API that would replay its old failure
        #[arg(long)]
        new_keys: bool,
        #[command(flatten)]
        table: TableFlags,
        #[command(flatten)]
        service: ServiceFlag,
        #[command(flatten)]
        urgent: UrgentFlag,
    },
    /// Print dead jobs as JSON, and then delete them from the queue of dead letters
    #[command(
        after_help = "Example:\n  drainer dlq drop --queue crm-sync --reason 'HTTP 400' > dropped.jsonl",
mut_arg("state", |state| state.hide(true)))]
    Drop {
        #[command(flatten)]
        filter: Filter,
        /// Every dead job; needed where no filter is given
        #[arg(long, conflicts_with_all = ["batch", "reason", "id", "tenant"])]
        all: bool,
    },
}

impl Command {
    pub async fn run(self) -> Result<Exit> {
        match self {
            Command::List { filter, json } => list(&filter, json).await,
            Command::Drop { filter, all } => discard(&filter, all).await,
            Command::Redrive {
                filter,
                new_keys,
                table,
                service,
                urgent,
            } => {
                match filter
                    .place
                    .open(Given {
                        table,
                        service,
                        urgent,
                        dlq: filter.dlq.clone(),
                    })
                    .await?
                {
                    Site::Cloud(cloud) => redrive(&cloud, &filter, new_keys).await,
                    Site::State(opened) => {
                        drop(opened);
                        let state = StateFile::own(
                            filter
                                .place
                                .state
                                .as_deref()
                                .expect("the site is a state file"),
                        )?;
                        let mut unmet = filter.ids();
                        let revived =
                            state.revive(|letter| filter.takes(letter, &mut unmet), new_keys)?;
                        say(format!(
                            "{} will go again with the next `drainer run`",
                            plural(revived, "job")
                        ));
                        check_all_met(
                            &unmet,
                            "to send a done job again, give `drainer run` --redo all and --where",
                        )
                        .map(|()| Exit::Done)
                    }
                }
            }
        }
    }
}

fn print(letter: &Message) -> io::Result<()> {
    let Death {
        reason,
        status,
        reply,
        ..
    } = death(letter);
    let stamp = &letter.stamp;
    let row = json!({
        "id": id(letter), "reason": reason, "status": status, "reply": reply,
        "attempts": stamp.history.attempts, "tries": stamp.tries, "batch": stamp.batch,
        "tenant": tenant(letter), "key": stamp.key, "message": Secrets::hidden_in_job(&letter.body),
    });
    writeln!(io::stdout(), "{}", json::one_line(&row.to_string()))
}

async fn discard(filter: &Filter, all: bool) -> Result<Exit> {
    ensure!(
        all || !filter.is_empty(),
        "this would delete every dead job\nhint: give --reason, --id, --batch or --tenant, or else --all"
    );
    let Site::Cloud(cloud) = filter
        .place
        .open(Given {
            dlq: filter.dlq.clone(),
            ..Given::default()
        })
        .await?
    else {
        bail!(
            "a state file's dead jobs are its results, and raise no alarm\n\
             hint: to be rid of one, take its row out of the file"
        );
    };
    let mut unmet = filter.ids();
    let mut dropped = 0;
    let scanned = scan(&cloud, async |scan, mut letters| {
        letters.retain(|letter| filter.takes(letter, &mut unmet));
        letters.iter().try_for_each(print).context(Unfinished)?;
        scan.delete(&letters.iter().collect::<Vec<_>>()).await?;
        dropped += letters.len() as u64;
        Ok(())
    });
    let scanned = scanned.await;
    say(format!("dropped {}", plural(dropped, "dead job")));
    match scanned? {
        Exit::Done => check_all_met(&unmet, "see `drainer dlq list`").map(|()| Exit::Done),
        unfinished => Ok(unfinished),
    }
}

#[derive(Default)]
struct Group {
    jobs: u64,
    ids: Vec<String>,
    reply: Option<String>,
}

async fn list(filter: &Filter, json: bool) -> Result<Exit> {
    let mut groups = BTreeMap::<String, Group>::new();
    let mut take = |letter: &Message| {
        let Death { reason, reply, .. } = death(letter);
        if filter.admits(letter) && json {
            print(letter)?;
        } else if filter.admits(letter) {
            let has_room = groups.len() < MOST_GROUPS || groups.contains_key(&reason);
            let group = groups
                .entry(if has_room {
                    reason
                } else {
                    "other reasons; see --json".into()
                })
                .or_default();
            group.jobs += 1;
            group
                .ids
                .extend((group.ids.len() < EXAMPLES).then(|| excerpt(&id(letter), 40)));
            group.reply = group.reply.take().or(reply);
        }
        Ok(())
    };
    let mut exit = Exit::Done;
    match filter
        .place
        .open(Given {
            dlq: filter.dlq.clone(),
            ..Given::default()
        })
        .await?
    {
        Site::State(state) => state.dead_letters(take)?,
        Site::Cloud(cloud) => {
            exit = scan(&cloud, async |_, letters| {
                letters.iter().try_for_each(&mut take)
            })
            .await?
        }
    }

    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, group)| std::cmp::Reverse(group.jobs));
    let mut out = io::stdout().lock();
    for (reason, Group { jobs, ids, reply }) in &groups {
        let more = if *jobs > ids.len() as u64 {
            ", …"
        } else {
            ""
        };
        writeln!(
            out,
            "{:>7}  {}\n{:9}ids: {}{more}",
            count(*jobs),
            excerpt(reason, 300),
            "",
            ids.join(", ")
        )?;
        if let Some(reply) = reply {
            writeln!(out, "{:9}one reply: {}", "", excerpt(reply, 200))?;
        }
    }
    if groups.is_empty() && !json && exit == Exit::Done {
        say("no dead jobs");
    }
    Ok(exit)
}

/// Gives `each` the dead letters until they end, it fails or a signal comes, and then shows them again.
async fn scan(
    cloud: &Cloud,
    mut each: impl AsyncFnMut(&mut Scan, Vec<Message>) -> Result<()>,
) -> Result<Exit> {
    let mut scan = Scan::begin(cloud.dead_letters().await?).await?;
    let stop = drain::catch_signals()?.stop;
    let scanned = async {
        let mut foreign = 0;
        while !stop.is_cancelled()
            && let Some(letters) = scan.next().await?
        {
            let (own, others): (Vec<_>, Vec<_>) = letters
                .into_iter()
                .partition(|letter| is_own(letter, cloud));
            foreign += others.len() as u64;
            each(&mut scan, own).await?;
        }
        if foreign > 0 {
            say(format!(
                "left alone {} of other queues",
                plural(foreign, "dead letter")
            ));
        }
        anyhow::Ok(if stop.is_cancelled() || scan.is_incomplete {
            Exit::Unfinished
        } else {
            Exit::Done
        })
    };
    let scanned = scanned.await;
    let ended = scan.end().await;
    scanned.and_then(|exit| ended.map(|()| exit))
}

/// A letter that names no queue may be anyone's, and is taken for this one's.
fn is_own(letter: &Message, cloud: &Cloud) -> bool {
    let named = letter
        .stamp
        .dead
        .as_ref()
        .and_then(|death| death.queue.as_deref());
    let Some(source) = letter.moved_from.as_deref().map(name_of).or(named) else {
        return true;
    };
    source == cloud.names.queue || cloud.urgent_name() == Some(source)
}

async fn redrive(cloud: &Cloud, filter: &Filter, new_keys: bool) -> Result<Exit> {
    let mut moved = BTreeMap::new();
    let mut keys = HashSet::new();
    let mut unmet = filter.ids();
    let scanned = scan(cloud, async |scan, mut letters| {
        // A job that dies again while we are still at it stays dead.
        letters.retain(|letter| {
            filter.takes(letter, &mut unmet)
                && keys.insert(crate::model::job::fingerprint(&[&letter.stamp.key]))
        });
        let (urgent, usual): (Vec<_>, Vec<_>) =
            letters.into_iter().partition(|letter| death(letter).urgent);
        if !urgent.is_empty() {
            let queue = cloud.urgent().await?.unwrap_or(&cloud.sqs);
            scan.redrive(&urgent, queue, new_keys, &mut moved).await?;
        }
        scan.redrive(&usual, &cloud.sqs, new_keys, &mut moved).await
    });
    let scanned = scanned.await;
    let total = moved.values().sum();
    say(format!(
        "sent {} back to {}",
        plural(total, "job"),
        cloud.names.queue
    ));
    let checked = |exit: Exit| match exit {
        Exit::Done => check_all_met(
            &unmet,
            "see `drainer dlq list`; to send a done job again, enqueue it",
        )
        .map(|()| exit),
        _ => Ok(exit),
    };
    if total == 0 {
        return scanned.and_then(checked);
    }
    if let Some(store) = cloud.store() {
        let count = |redriven: u64| Count {
            redriven,
            ..Count::default()
        };
        let by_batch = moved
            .into_iter()
            .filter_map(|(batch, jobs)| Some((batch?, count(jobs))))
            .collect();
        let queue = &cloud.names.queue;
        if let Err(error) = tokio::try_join!(
            report::add(&store, queue, count(total)),
            batches::add(&store, queue, by_batch, cloud.clock.now())
        ) {
            tracing::warn!("the table will go on counting these as dead: {error:#}");
        }
    }
    super::wake(cloud).await;
    scanned.context(Unfinished).and_then(checked)
}
