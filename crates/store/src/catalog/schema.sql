CREATE TABLE state (
    collecting INTEGER NOT NULL,
    retired_pack INTEGER NOT NULL
);
INSERT INTO state VALUES (0, 0);

CREATE TABLE packs (
    id INTEGER PRIMARY KEY,
    size INTEGER NOT NULL,
    durable INTEGER NOT NULL DEFAULT 0,
    erased INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE objects (
    hash BLOB PRIMARY KEY,
    pack INTEGER NOT NULL,
    offset INTEGER NOT NULL,
    length INTEGER NOT NULL,
    leaf INTEGER NOT NULL,
    doomed INTEGER NOT NULL DEFAULT 0,
    damaged INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

CREATE TABLE fresh_roots (hash BLOB PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE memos (key TEXT PRIMARY KEY, hash BLOB NOT NULL) WITHOUT ROWID;

CREATE TABLE pins (
    owner TEXT,
    key TEXT,
    position INTEGER,
    hash BLOB NOT NULL,
    PRIMARY KEY (owner, key, position)
) WITHOUT ROWID;

CREATE TABLE images (id TEXT PRIMARY KEY, object BLOB NOT NULL, record TEXT NOT NULL, added INTEGER NOT NULL);

CREATE TABLE image_names (name TEXT PRIMARY KEY, image TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE nodes (
    seq INTEGER PRIMARY KEY,
    id BLOB NOT NULL UNIQUE,
    tree BLOB NOT NULL,
    image BLOB NOT NULL,
    machine BLOB,
    sandbox TEXT NOT NULL,
    ordinal INTEGER NOT NULL,
    automatic INTEGER NOT NULL,
    created INTEGER NOT NULL,
    expires INTEGER,
    left_by TEXT,
    facts TEXT NOT NULL
);
CREATE INDEX nodes_by_sandbox ON nodes (sandbox);

CREATE TABLE edges (
    child INTEGER,
    position INTEGER,
    parent INTEGER NOT NULL,
    PRIMARY KEY (child, position)
) WITHOUT ROWID;
CREATE INDEX edges_by_parent ON edges (parent);

CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    base BLOB NOT NULL,
    head BLOB NOT NULL,
    record TEXT NOT NULL
);

CREATE TABLE redo (
    sandbox TEXT,
    position INTEGER,
    node BLOB NOT NULL,
    PRIMARY KEY (sandbox, position)
) WITHOUT ROWID;

CREATE TABLE usage (
    sandbox TEXT PRIMARY KEY,
    nodes INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    ordinal INTEGER NOT NULL,
    stale INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

CREATE TABLE tags (name TEXT PRIMARY KEY, node BLOB NOT NULL) WITHOUT ROWID;
CREATE INDEX tags_by_node ON tags (node);
