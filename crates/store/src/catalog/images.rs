//! Images and their names.

use marcot_api::{Code, Error, Result, Timestamp};

use crate::{Catalog, Hash};

#[derive(Clone, Debug, PartialEq)]
pub struct ImageRow {
    pub id: String,
    /// The row keeps this alive.
    pub object: Hash,
    /// The store does not look into it.
    pub record: String,
    /// In order. There may be none.
    pub names: Vec<String>,
    pub added: Timestamp,
}

impl Catalog {
    /// An image that is there keeps its names and its date.
    pub fn add_image(&self, id: &str, object: Hash, record: &str) -> Result<()> {
        self.add_root(object)?;
        self.run(
            "INSERT INTO images VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET object = ?2, record = ?3",
            (id, object, record, Timestamp::now().as_millisecond()),
        )
        .map(drop)
    }

    /// Takes the name from any other image that has it.
    pub fn name_image(&self, name: &str, id: &str) -> Result<()> {
        match self
            .run("INSERT OR REPLACE INTO image_names SELECT ?, id FROM images WHERE id = ?", (name, id))?
        {
            true => Ok(()),
            false => Err(Error::new(Code::NotFound, format!("there is no image {id}"))),
        }
    }

    pub fn unname_image(&self, name: &str) -> Result<()> {
        self.run("DELETE FROM image_names WHERE name = ?", [name]).map(drop)
    }

    /// Removes it with its names. Nodes keep what they need of it.
    pub fn remove_image(&self, id: &str) -> Result<()> {
        self.run("DELETE FROM image_names WHERE image = ?", [id])?;
        self.run("DELETE FROM images WHERE id = ?", [id]).map(drop)
    }

    pub fn image(&self, id: &str) -> Result<Option<ImageRow>> {
        let row =
            self.row("SELECT object, record, added FROM images WHERE id = ?", [id], |row| row.try_into())?;
        let Some((object, record, added)) = row else { return Ok(None) };
        let names = self.values("SELECT name FROM image_names WHERE image = ? ORDER BY name", [id])?;
        let added = Timestamp::from_millisecond(added).unwrap_or_default();
        Ok(Some(ImageRow { id: id.into(), object, record, names, added }))
    }

    pub fn image_named(&self, name: &str) -> Result<Option<ImageRow>> {
        let id = self.value::<String>("SELECT image FROM image_names WHERE name = ?", [name])?;
        id.map_or(Ok(None), |id| self.image(&id))
    }

    /// Newest first.
    pub fn images(&self) -> Result<Vec<ImageRow>> {
        let ids = self.values::<String>("SELECT id FROM images ORDER BY rowid DESC", ())?;
        ids.iter().filter_map(|id| self.image(id).transpose()).collect()
    }
}
