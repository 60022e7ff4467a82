//! The index of packs and objects, and the memos and pins that point into it.

use marcot_api::Result;
use rusqlite::Row;

use crate::pack::{Location, PACK_SIZE};
use crate::store::missing;
use crate::{Catalog, Hash};

#[derive(Clone, Copy)]
pub(crate) struct PackRow {
    pub id: u32,
    /// The end of the last committed record.
    pub size: u64,
    /// Up to here it has been synced.
    pub durable: u64,
    /// The bytes below `size` that held garbage, and have been erased.
    pub erased: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct ObjectRow {
    pub at: Location,
    pub hash: Hash,
    /// A collection found it unreachable, and writers must not rely on it.
    pub doomed: bool,
    /// A check could not read it, and putting it again replaces it.
    pub damaged: bool,
}

fn location(row: &Row) -> rusqlite::Result<Location> {
    Ok(Location { pack: row.get(0)?, offset: row.get(1)?, length: row.get(2)?, leaf: row.get(3)? })
}

impl Catalog {
    pub(crate) fn locate(&self, hash: Hash) -> Result<Option<Location>> {
        self.row("SELECT pack, offset, length, leaf FROM objects WHERE hash = ?", [hash], location)
    }

    /// Whether a writer may rely on the object.
    pub(crate) fn holds(&self, hash: Hash) -> Result<bool> {
        self.exists("SELECT 1 FROM objects WHERE hash = ? AND NOT doomed AND NOT damaged", [hash])
    }

    /// A sound object that is already listed keeps its place, which may have been synced when the new one has not.
    pub(crate) fn add_object(&self, hash: Hash, at: Location) -> Result<()> {
        self.run(
            "INSERT INTO objects VALUES (?1, ?2, ?3, ?4, ?5, 0, 0) ON CONFLICT DO UPDATE SET doomed = 0, damaged = 0,
             pack = iif(damaged, ?2, pack), offset = iif(damaged, ?3, offset), length = iif(damaged, ?4, length)",
            (hash, at.pack, at.offset, at.length, at.leaf),
        )
        .map(drop)
    }

    /// In the order in which they are on disk.
    pub(crate) fn objects(&self) -> Result<Vec<ObjectRow>> {
        let sql = "SELECT pack, offset, length, leaf, hash, doomed, damaged FROM objects";
        let mut objects: Vec<_> = self.rows(sql, (), |row| {
            Ok(ObjectRow { at: location(row)?, hash: row.get(4)?, doomed: row.get(5)?, damaged: row.get(6)? })
        })?;
        objects.sort_unstable_by_key(|object| object.at);
        Ok(objects)
    }

    /// The objects that rows keep alive.
    pub(crate) fn roots(&self) -> Result<Vec<Hash>> {
        self.values(
            "SELECT tree FROM nodes UNION SELECT image FROM nodes UNION SELECT machine FROM nodes WHERE machine NOT NULL
             UNION SELECT object FROM images UNION SELECT hash FROM pins",
            (),
        )
    }

    pub(crate) fn packs(&self) -> Result<Vec<PackRow>> {
        self.rows("SELECT id, size, durable, erased FROM packs", (), |row| {
            Ok(PackRow { id: row.get(0)?, size: row.get(1)?, durable: row.get(2)?, erased: row.get(3)? })
        })
    }

    /// The packs that have room, and the first number above all that have been listed.
    pub(crate) fn open_packs(&self) -> Result<(Vec<u32>, u32)> {
        let last = "SELECT max(retired_pack, ifnull((SELECT max(id) FROM packs), 0)) FROM state";
        Ok((
            self.values("SELECT id FROM packs WHERE size < ?", [PACK_SIZE])?,
            self.value(last, ())?.unwrap_or(0) + 1,
        ))
    }

    /// Zero for a pack that is not listed yet, and `None` for one that never will be.
    pub(crate) fn pack_size(&self, id: u32) -> Result<Option<u64>> {
        let sql =
            "SELECT size FROM packs WHERE id = ?1 UNION ALL SELECT 0 FROM state WHERE retired_pack < ?1";
        self.value(sql, [id])
    }

    pub(crate) fn grow_pack(&self, id: u32, size: u64) -> Result<()> {
        let sql =
            "INSERT INTO packs (id, size) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET size = max(size, ?2)";
        self.run(sql, (id, size)).map(drop)
    }

    pub(crate) fn set_durable(&self, id: u32, size: u64) -> Result<()> {
        self.run("UPDATE packs SET durable = max(durable, ?) WHERE id = ?", (size, id)).map(drop)
    }

    /// Must come with every row that points to an object, so that a collection under way learns of it.
    pub(crate) fn add_root(&self, hash: Hash) -> Result<()> {
        self.locate(hash)?.ok_or_else(|| missing(hash))?;
        self.run("INSERT OR IGNORE INTO fresh_roots SELECT ? FROM state WHERE collecting", [hash]).map(drop)
    }

    /// Notes the result of some work. It does not keep the object alive.
    pub fn set_memo(&self, key: &str, hash: Hash) -> Result<()> {
        self.add_root(hash)?;
        self.run("INSERT OR REPLACE INTO memos VALUES (?, ?)", (key, hash)).map(drop)
    }

    pub fn memo(&self, key: &str) -> Result<Option<Hash>> {
        self.value("SELECT hash FROM memos JOIN objects USING (hash) WHERE key = ? AND NOT doomed", [key])
    }

    /// Keeps objects alive, in place of those that this key kept.
    pub fn pin(&self, owner: &str, key: &str, hashes: &[Hash]) -> Result<()> {
        self.unpin(owner, key)?;
        for (position, &hash) in hashes.iter().enumerate() {
            self.add_root(hash)?;
            self.run("INSERT INTO pins VALUES (?, ?, ?, ?)", (owner, key, position, hash))?;
        }
        Ok(())
    }

    pub fn unpin(&self, owner: &str, key: &str) -> Result<()> {
        self.run("DELETE FROM pins WHERE owner = ? AND key = ?", (owner, key)).map(drop)
    }

    pub fn unpin_all(&self, owner: &str) -> Result<()> {
        self.run("DELETE FROM pins WHERE owner = ?", [owner]).map(drop)
    }

    pub fn pinned(&self, owner: &str, key: &str) -> Result<Vec<Hash>> {
        self.values("SELECT hash FROM pins WHERE owner = ? AND key = ? ORDER BY position", (owner, key))
    }

    /// An owner's keys, in order, each with its objects.
    pub fn pins(&self, owner: &str) -> Result<Vec<(String, Vec<Hash>)>> {
        let keys =
            self.values::<String>("SELECT DISTINCT key FROM pins WHERE owner = ? ORDER BY key", [owner])?;
        keys.into_iter().map(|key| self.pinned(owner, &key).map(|hashes| (key, hashes))).collect()
    }
}
