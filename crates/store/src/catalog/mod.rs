//! The SQLite database: where objects are, and everything that can change.

mod images;
mod names;
mod nodes;
mod objects;

use std::io;
use std::time::Duration;

use marcot_api::{Code, Error, Result};
use rusqlite::config::DbConfig;
use rusqlite::types::FromSql;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, Params, Row, ffi};

pub use self::images::ImageRow;
pub(crate) use self::names::GRACE_SECONDS;
pub use self::names::{SandboxRow, check_name};
pub use self::nodes::{NewNode, Node};
pub(crate) use self::objects::{ObjectRow, PackRow};
use crate::{Store, locked};

/// The first process to open the catalog reads its whole log. But emptying the log syncs, so a commit does
/// that only at this size.
const MAX_LOG: u64 = 1 << 20;
/// Who syncs anyway empties the log at this size.
pub(crate) const TIDY_LOG: u64 = 128 << 10;
/// About two minutes.
const MAX_BUSY_WAITS: i32 = 60_000;
const IDLE_CONNECTIONS: usize = 8;

/// The catalog, inside one transaction.
pub struct Catalog {
    connection: Connection,
}

impl Store {
    /// Runs `look` on one consistent state of the catalog. It waits for no writer.
    pub fn read<T>(&self, look: impl FnOnce(&Catalog) -> Result<T>) -> Result<T> {
        self.peek(|catalog| catalog.transaction("BEGIN", "ROLLBACK", look))
    }

    /// Runs `change` as one transaction, which an error takes back. Other writers wait meanwhile, so it must not
    /// start another. On a full disk it may use the store's reserve.
    pub fn write<T>(&self, change: impl FnOnce(&Catalog) -> Result<T>) -> Result<T> {
        let borrowed = self.make_room();
        let outcome = self.transact(change);
        if borrowed {
            self.take_room_back();
        }
        outcome
    }

    pub(crate) fn transact<T>(&self, change: impl FnOnce(&Catalog) -> Result<T>) -> Result<T> {
        let value = self.peek(|catalog| catalog.transaction("BEGIN IMMEDIATE", "COMMIT", change))?;
        self.shorten_log(MAX_LOG);
        Ok(value)
    }

    /// Lends a connection on which each statement is its own transaction.
    pub(crate) fn peek<T>(&self, look: impl FnOnce(&Catalog) -> Result<T>) -> Result<T> {
        let idle = locked(&self.0.connections).pop();
        let catalog = match idle {
            Some(catalog) => catalog,
            // Even reading needs some disk, for the index of the log.
            None => self.connect().or_else(|_| {
                self.make_room();
                self.connect()
            })?,
        };
        let outcome = look(&catalog);
        let mut connections = locked(&self.0.connections);
        if catalog.connection.is_autocommit() && connections.len() < IDLE_CONNECTIONS {
            connections.push(catalog);
        }
        outcome
    }

    fn connect(&self) -> Result<Catalog> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connect = || {
            let connection = Connection::open_with_flags(self.dir().join("catalog"), flags)?;
            connection.busy_handler(Some(wait_for_lock))?;
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
            connection.set_prepared_statement_cache_capacity(64);
            connection.execute_batch(
                "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = 0;
                 PRAGMA cache_size = -1024; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY",
            )?;
            Ok(Catalog { connection })
        };
        connect().map_err(failure)
    }

    pub(crate) fn create_catalog(&self) -> Result<()> {
        self.peek(|catalog| {
            // Small pages keep the log short, since a commit changes a row or two in each of many.
            catalog
                .batch("PRAGMA page_size = 2048; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL")
        })?;
        self.transact(|catalog| match catalog.exists("SELECT 1 FROM sqlite_schema", ())? {
            true => Ok(()),
            false => catalog.batch(include_str!("schema.sql")),
        })?;
        self.sync_catalog()
    }

    /// Empties the log if it is longer than `limit`, unless somebody is using it. Nothing is lost if that
    /// fails, as it may on a full disk.
    pub(crate) fn shorten_log(&self, limit: u64) {
        if self.dir().join("catalog-wal").metadata().map_or(0, |metadata| metadata.len()) <= limit {
            return;
        }
        let _ = self.peek(|catalog| {
            catalog.connection.busy_handler(None).map_err(failure)?;
            // The passive one does the slow part without keeping writers out.
            let outcome = catalog.batch("PRAGMA wal_checkpoint(PASSIVE); PRAGMA wal_checkpoint(TRUNCATE)");
            catalog.connection.busy_handler(Some(wait_for_lock)).map_err(failure)?;
            outcome
        });
    }

    /// SQLite holds no lock on the log, so closing another descriptor of it is safe.
    pub(crate) fn sync_catalog(&self) -> Result<()> {
        Ok(fs_err::File::open(self.dir().join("catalog-wal"))?.sync_data()?)
    }
}

/// SQLite's own handler sleeps for longer than most transactions here take.
fn wait_for_lock(waits: i32) -> bool {
    std::thread::sleep(Duration::from_micros(100 * u64::from(waits.unsigned_abs() + 1).min(20)));
    waits < MAX_BUSY_WAITS
}

impl Catalog {
    fn transaction<T>(&self, begin: &str, end: &str, body: impl FnOnce(&Catalog) -> Result<T>) -> Result<T> {
        self.run(begin, ())?;
        let outcome = body(self).and_then(|value| self.run(end, ()).map(|_| value));
        if !self.connection.is_autocommit() {
            let _ = self.run("ROLLBACK", ());
        }
        outcome
    }

    pub(crate) fn trim(&self) {
        let _ = self.batch("PRAGMA shrink_memory");
    }

    pub(crate) fn batch(&self, sql: &str) -> Result<()> {
        self.connection.execute_batch(sql).map_err(failure)
    }

    /// Says whether a row changed.
    pub(crate) fn run(&self, sql: &str, params: impl Params) -> Result<bool> {
        let changed = self.connection.prepare_cached(sql).and_then(|mut statement| statement.execute(params));
        Ok(changed.map_err(failure)? > 0)
    }

    pub(crate) fn row<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&Row) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        let mut statement = self.connection.prepare_cached(sql).map_err(failure)?;
        statement.query_row(params, read).optional().map_err(failure)
    }

    pub(crate) fn rows<T, C: FromIterator<T>>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<C> {
        let mut statement = self.connection.prepare_cached(sql).map_err(failure)?;
        statement.query_map(params, read).and_then(Iterator::collect).map_err(failure)
    }

    pub(crate) fn value<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        self.row(sql, params, |row| row.get(0))
    }

    pub(crate) fn values<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        self.rows(sql, params, |row| row.get(0))
    }

    pub(crate) fn exists(&self, sql: &str, params: impl Params) -> Result<bool> {
        Ok(self.row(sql, params, |_| Ok(()))?.is_some())
    }
}

fn failure(error: rusqlite::Error) -> Error {
    let Some(cause) = error.sqlite_error() else {
        return Error::new(Code::Corrupt, format!("the store's catalog has a malformed row: {error}"));
    };
    let message = format!("the store's catalog: {error}");
    match (cause.code, cause.extended_code) {
        (ErrorCode::DiskFull, _) | (_, ffi::SQLITE_IOERR_SHMSIZE) => {
            Error::from(io::Error::from_raw_os_error(libc::ENOSPC)).context("writing the store's catalog")
        }
        (ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked, _) => {
            Error::new(Code::Busy, message).hint("another marcot process is holding it; is one suspended?")
        }
        (ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase, _) => Error::new(Code::Corrupt, message)
            .hint("restore MARCOT_HOME from a backup, or move it aside and load bundles into a new one"),
        (ErrorCode::ReadOnly | ErrorCode::PermissionDenied, _) => Error::new(Code::PermissionDenied, message),
        (ErrorCode::SystemIoFailure | ErrorCode::CannotOpen, _) => Error::new(Code::Io, message),
        _ => Error::internal(message),
    }
}
