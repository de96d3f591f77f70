//! The archive: one server's SQLite database of accounting records.
//!
//! The ledger numbers the records, and every server stores them in that order, so storing one again changes
//! nothing. `handlers/archiving.rs` fills the archive.
//!
//! | File | Contents |
//! | --- | --- |
//! | `schema.sql` | the tables, which admins may query too |
//! | `record.rs` | a record as JSON |
//! | `mod.rs` | opening the database, and storing, copying and expiring records |
//! | `jobs.rs` | finding and listing jobs |
//! | `usage.rs` | summing use over a span of time |

mod jobs;
mod record;
#[cfg(test)]
mod tests;
mod usage;

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berth_net::api::accounting::RecordPage;
use berth_net::api::view::{AdminAction, Job, Number};
use berth_sched::time::Timestamp;
use rusqlite::{Connection, ErrorCode, Transaction, params};

pub use self::record::{Attempt, Record};
use self::usage::{DailyUse, day_of, rates};

/// The value of `user_version` that `schema.sql` sets.
const SCHEMA_VERSION: u32 = 1;
/// A page of records ends with this many records, or once it has this many bytes.
const PAGE_RECORDS: u64 = 2000;
const PAGE_BYTES: usize = 4 << 20;
/// The most rows of one table that one call of [`Archive::expire`] deletes.
const MAX_EXPIRED: usize = 5000;

/// An open database. Its methods block.
pub struct Archive(Connection);

impl Archive {
    /// The database's file in a server's data directory.
    pub fn path(dir: &Path) -> PathBuf {
        dir.join("records.sqlite")
    }

    /// Opens or creates the database in a data directory. A damaged one is set aside, so that the server fetches
    /// the records from its peers again.
    pub fn open(dir: &Path) -> Result<Self> {
        let path = Self::path(dir);
        let opened = Self::open_file(&path);
        let code = opened
            .as_ref()
            .err()
            .and_then(|error| error.downcast_ref::<rusqlite::Error>()?.sqlite_error_code());
        if !matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) {
            return opened.with_context(|| format!("cannot open {}", path.display()));
        }
        tracing::error!(path = %path.display(), "the accounting records are damaged, and will be fetched again");
        std::fs::rename(&path, path.with_extension("damaged"))?;
        Self::create(dir)
    }

    /// Creates an empty database in a data directory, in place of any that is there.
    pub fn create(dir: &Path) -> Result<Self> {
        let path = Self::path(dir);
        for extension in ["sqlite", "sqlite-wal", "sqlite-shm"] {
            let old = path.with_extension(extension);
            if old.exists() {
                std::fs::remove_file(old)?;
            }
        }
        Self::open_file(&path).with_context(|| format!("cannot create {}", path.display()))
    }

    /// A database that has no file, for the simulation.
    pub fn in_memory() -> Result<Self> {
        Self::set_up(Connection::open_in_memory()?)
    }

    fn open_file(path: &Path) -> Result<Self> {
        // The records have users' command lines, so others must not read them.
        OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        let connection = Connection::open(path)?;
        // With a write-ahead log, an admin's long query holds up no write.
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")?;
        Self::set_up(connection)
    }

    fn set_up(mut connection: Connection) -> Result<Self> {
        let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(version <= SCHEMA_VERSION, "a later release of berth has written it");
        if version == 0 {
            let transaction = connection.transaction()?;
            transaction.execute_batch(include_str!("schema.sql"))?;
            transaction.commit()?;
        }
        let archive = Self(connection);
        archive.through()?;
        Ok(archive)
    }

    /// The number up to which this database has every record.
    pub fn through(&self) -> Result<u64> {
        Ok(self.0.prepare_cached("SELECT through FROM progress")?.query_row([], |row| row.get(0))?)
    }

    /// Durably stores some records, which are all that there are up to the number `through`. Those that the
    /// database has already are skipped.
    pub fn store(
        &mut self,
        records: impl IntoIterator<Item = Result<(u64, Record)>>,
        through: u64,
    ) -> Result<()> {
        let stored = self.through()?;
        if through <= stored {
            return Ok(());
        }
        let transaction = self.0.transaction()?;
        let mut daily_use = DailyUse::default();
        let mut bounds = Bounds::default();
        let mut buffer = Vec::new();
        for numbered in records {
            let (number, record) = numbered?;
            if !(stored + 1..=through).contains(&number) {
                continue;
            }
            buffer.clear();
            serde_json::to_writer(&mut buffer, &record)?;
            let detail = str::from_utf8(&buffer)?;
            match &record {
                Record::Attempt(attempt) => {
                    insert_attempt(&transaction, number, attempt, detail)?;
                    daily_use.add(&attempt.job);
                    bounds.add(&attempt.job);
                }
                Record::AdminAction(AdminAction { time, by, action }) => {
                    let insert = "INSERT INTO admin_actions VALUES (?, ?, ?, ?, ?)";
                    transaction.execute(insert, params![number, time.0, by, action, detail])?;
                }
                Record::EarlierUse { before, .. } => {
                    transaction.execute(
                        "INSERT INTO earlier_use VALUES (?, ?, ?)",
                        params![number, before.0, detail],
                    )?;
                }
            }
        }
        daily_use.store(&transaction)?;
        bounds.store(&transaction)?;
        transaction.execute("UPDATE progress SET through = ?", [through])?;
        Ok(transaction.commit()?)
    }

    /// Stores a page from another server or from a backup.
    pub fn store_page(&mut self, page: &RecordPage) -> Result<()> {
        let parse = |(number, json): &(u64, String)| Ok((*number, serde_json::from_str(json)?));
        self.store(page.records.iter().map(parse), page.through)
    }

    /// The next records after this number.
    pub fn page(&self, after: u64) -> Result<RecordPage> {
        let mut page = RecordPage { records: Vec::new(), through: self.through()? };
        let mut select = self.0.prepare_cached(
            "SELECT record, detail FROM attempts WHERE record > ?1
             UNION ALL SELECT record, detail FROM admin_actions WHERE record > ?1
             UNION ALL SELECT record, detail FROM earlier_use WHERE record > ?1 ORDER BY record",
        )?;
        let mut rows = select.query([after.min(page.through)])?;
        let mut bytes = 0;
        while let Some(row) = rows.next()? {
            let (number, json): (u64, String) = row.try_into()?;
            bytes += json.len();
            page.records.push((number, json));
            if page.records.len() as u64 == PAGE_RECORDS || bytes > PAGE_BYTES {
                page.through = number;
                break;
            }
        }
        Ok(page)
    }

    /// Up to `most` of the admins' actions after the record with this number, each with its own number.
    pub fn admin_actions(&self, after: u64, most: usize) -> Result<Vec<(u64, AdminAction)>> {
        let mut select = self.0.prepare_cached(
            "SELECT record, time, admin, action FROM admin_actions WHERE record > ? ORDER BY record LIMIT ?",
        )?;
        let rows = select.query_map(params![to_sql(after), most], |row| {
            Ok((row.get(0)?, AdminAction { time: Number(row.get(1)?), by: row.get(2)?, action: row.get(3)? }))
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    /// Deletes some of the records from the days before that of `time`, and returns whether there may be more.
    pub fn expire(&mut self, time: Timestamp) -> Result<bool> {
        let before = day_of(Number::seconds(time).0);
        let transaction = self.0.transaction()?;
        let mut has_more = false;
        for (table, column) in [("attempts", "ended"), ("admin_actions", "time"), ("earlier_use", "before")] {
            let old = format!("SELECT record FROM {table} WHERE {column} < ? LIMIT {MAX_EXPIRED}");
            has_more |= transaction
                .execute(&format!("DELETE FROM {table} WHERE record IN ({old})"), [before])?
                == MAX_EXPIRED;
        }
        transaction.execute("DELETE FROM daily_use WHERE by_account IN (0, 1) AND day < ?", [before])?;
        transaction.commit()?;
        Ok(has_more)
    }
}

/// An id or a number as SQLite can take it, whose integers have a sign.
fn to_sql(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

fn insert_attempt(transaction: &Transaction<'_>, number: u64, attempt: &Attempt, detail: &str) -> Result<()> {
    let Attempt { job, is_last, .. } = attempt;
    let [cores, gpus, nodes, memory, billing] = rates(job);
    let [started, cpu_time, peak_memory] =
        [job.started, job.cpu_time, job.peak_memory].map(|number| Some(number?.0));
    let ended = job.ended.unwrap_or(job.submitted).0;
    let insert = "INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    transaction.prepare_cached(insert)?.execute(params![
        number,
        job.id.0,
        job.attempt,
        is_last,
        job.array.is_some(),
        job.array_id.map(|id| id.0),
        job.array_index,
        job.user,
        job.account,
        job.qos,
        job.queue,
        job.name,
        job.submitted.0,
        started,
        ended,
        job.outcome.map(|outcome| outcome.to_string()),
        job.exit_code,
        cores,
        gpus,
        nodes,
        memory,
        billing,
        cpu_time,
        peak_memory,
        detail,
    ])?;
    Ok(())
}

/// What some attempts add to the bounds by which queries narrow their search.
#[derive(Default)]
struct Bounds {
    /// For each day, the lowest id of a job that ended on it, and the highest id of one that was submitted on
    /// it.
    days: BTreeMap<i64, (Option<u64>, Option<u64>)>,
    /// The longest run, in seconds.
    longest: f64,
}

impl Bounds {
    fn add(&mut self, job: &Job) {
        let ended = job.ended.unwrap_or(job.submitted).0;
        let (lowest, _) = self.days.entry(day_of(ended)).or_default();
        *lowest = Some(job.id.0.min(lowest.unwrap_or(u64::MAX)));
        let (_, highest) = self.days.entry(day_of(job.submitted.0)).or_default();
        *highest = Some(job.id.0).max(*highest);
        if let (Some(started), None) = (job.started, &job.array) {
            self.longest = self.longest.max(ended - started.0);
        }
    }

    fn store(self, transaction: &Transaction<'_>) -> Result<()> {
        let mut note_day = transaction.prepare_cached(
            "INSERT INTO days VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET
                lowest_ended = coalesce(min(lowest_ended, ?2), lowest_ended, ?2),
                highest_submitted = coalesce(max(highest_submitted, ?3), highest_submitted, ?3)",
        )?;
        for (day, (lowest, highest)) in self.days {
            note_day.execute(params![day, lowest, highest])?;
        }
        transaction.execute("UPDATE progress SET longest = ?1 WHERE longest < ?1", [self.longest])?;
        Ok(())
    }
}
