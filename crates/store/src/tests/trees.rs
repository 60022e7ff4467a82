use std::collections::{BTreeMap, BTreeSet};

use marcot_protocol::edit::{Edit, Origin, Sink};

use super::model::{Content, Model, View, history, view, within};
use super::*;

const SEEDS: u64 = 40;

fn for_each_pair(mut check: impl FnMut(&Batch, &(TreeId, Model), &(TreeId, Model))) {
    let store = fixture();
    let batch = store.begin().unwrap();
    for seed in 0..SEEDS {
        let states = history(&batch, seed);
        for (from, to) in [(0, 9), (9, 0), (8, 9), (9, 8), (4, 6), (7, 6), (5, 5)] {
            check(&batch, &states[from], &states[to]);
        }
    }
}

fn edit(editor: &mut Editor, edit: Edit) -> Result<()> {
    Ok(editor.edit(edit)?)
}

#[test]
fn edits_give_what_the_model_has_and_the_same_id_each_time() {
    let (store, other) = (fixture(), fixture());
    let (batch, other) = (store.begin().unwrap(), other.begin().unwrap());
    for seed in 0..SEEDS {
        for ((tree, model), (again, _)) in history(&batch, seed).into_iter().zip(history(&other, seed)) {
            assert_eq!(view(&batch, tree), model.view(), "seed {seed}");
            assert_eq!(batch.totals(tree).unwrap().entries + 1, model.view().len() as u64);
            assert_eq!(tree, again);
            batch.verify_trees([tree]).unwrap();
        }
    }
}

#[test]
fn sending_turns_one_state_into_the_other() {
    for_each_pair(|batch, (from, before), (to, after)| {
        let (mut changed, mut fresh) = (before.clone(), Model::new());
        batch.send(Some(*from), *to, &mut changed).unwrap();
        batch.send(None, *to, &mut fresh).unwrap();
        assert_eq!(changed.view(), after.view());
        assert_eq!(fresh.view(), after.view());
    });
}

#[test]
fn writing_everything_again_gives_the_same_id() {
    for_each_pair(|batch, (tree, _), _| {
        let mut editor = Editor::new(batch, Some(*tree)).unwrap();
        batch.send(None, *tree, &mut editor).unwrap();
        assert_eq!(editor.finish().unwrap(), *tree);
    });
}

#[test]
fn diff_differs_and_distance_agree_with_the_model() {
    for_each_pair(|batch, (from, before), (to, after)| {
        let (before, after) = (before.view(), after.view());
        let shown = |view: &View, path: &Vec<u8>| {
            view.get(path).cloned().map(|(meta, content, _)| match content {
                Content::Dir => (Meta { mtime: Time::default(), ..meta }, content),
                _ => (meta, content),
            })
        };
        let paths = before.keys().chain(after.keys());
        let expected: BTreeSet<_> =
            paths.filter(|path| shown(&before, path) != shown(&after, path)).cloned().collect();
        let diff = |filters: &[&[u8]]| {
            let mut found = BTreeSet::new();
            let note = |change: Difference| {
                assert!(found.insert(change.path));
                Ok(())
            };
            batch.diff_paths(*from, *to, filters, note).unwrap();
            found
        };
        assert_eq!(diff(&[]), expected);
        let filtered = expected.iter().filter(|path| within(path, b"a") || within(path, b"b/a"));
        assert_eq!(diff(&[b"a", b"b/a"]), filtered.cloned().collect());
        assert_eq!(batch.differs(*from, *to).unwrap(), !expected.is_empty());
        assert_eq!(batch.distance(*from, *to).unwrap().entries, expected.len() as u64);
    });
}

#[test]
fn a_delta_over_its_lower_tree_shows_the_target_with_whole_link_groups() {
    for_each_pair(|batch, (lower, below), (to, wanted)| {
        let layered = |view: View, layer: u8| {
            view.into_iter()
                .map(move |(path, (meta, content, first))| (path, (meta, content, (layer, first))))
        };
        let mut shown = BTreeMap::from_iter(layered(below.view(), 0));
        for (path, entry) in layered(view(batch, batch.delta(*lower, *to).unwrap()), 1) {
            if entry.1 != Content::Dir {
                shown.retain(|other, _| !within(other, &path));
            }
            if entry.1 != Content::Special(Special::Char { major: 0, minor: 0 }) {
                shown.insert(path, entry);
            }
        }
        let mut first_names = BTreeMap::new();
        let shown = shown.into_iter().map(|(path, (meta, content, inode))| {
            let first = first_names.entry(inode).or_insert(path.clone()).clone();
            (path, (meta, content, first))
        });
        assert_eq!(shown.collect::<View>(), wanted.view());
    });
}

#[test]
fn a_large_directory_is_cheap_to_edit_and_has_one_form() {
    let store = fixture();
    let batch = store.begin().unwrap();
    let file = Entry::file(meta(0o644), batch.put_blob(b"x").unwrap());
    let change = |base, names: std::ops::Range<u32>, add: bool| {
        let mut editor = Editor::new(&batch, base).unwrap();
        for name in names.map(|number| number.to_string()) {
            if add { editor.set(name.as_bytes(), file.clone()) } else { editor.remove(name.as_bytes()) }
                .unwrap();
        }
        editor.finish().unwrap()
    };
    // More than the editor keeps in memory at once.
    let large = change(None, 0..100_000, true);
    assert_eq!(batch.totals(large).unwrap(), Totals { entries: 100_000, bytes: 100_000 });

    let before = batch.added();
    let edited = with_files(&batch, Some(large), &[("777", b"changed")]).unwrap();
    assert!(batch.added() - before < 5000, "{}", batch.added() - before);
    assert_eq!(batch.distance(large, edited).unwrap(), Totals { entries: 1, bytes: 7 });

    let medium = change(None, 0..2000, true);
    assert_eq!(change(Some(change(None, 0..50, true)), 50..2000, true), medium);
    assert_eq!(change(Some(medium), 64..2000, false), change(None, 0..64, true));
    let children = batch.children(&batch.root(medium).unwrap()).unwrap();
    assert!(children.len() == 2000 && children.is_sorted_by_key(|(name, _)| name));
    assert_eq!(batch.distance(medium, change(None, 0..3, true)).unwrap().entries, 1997);
}

#[test]
fn the_deepest_tree_fits_a_small_stack_and_one_deeper_is_refused() {
    let store = fixture();
    let work = || {
        let batch = store.begin().unwrap();
        let (empty, mut entry) =
            (with_files(&batch, None, &[]).unwrap(), Entry::special(meta(0), Special::Fifo));
        let mut tree = empty;
        for _ in 0..MAX_DEPTH {
            let mut editor = Editor::new(&batch, None).unwrap();
            editor.set(b"d", entry).unwrap();
            tree = editor.finish().unwrap();
            entry = batch.root(tree).unwrap();
        }
        let (mut editor, deepest) = (Editor::new(&batch, Some(tree)).unwrap(), ["d"; MAX_DEPTH].join("/"));
        assert_eq!(code(editor.set(b"d", entry)), Code::LimitExceeded);
        editor.dir(deepest.as_bytes(), meta(0)).unwrap();
        assert_eq!(code(editor.dir(format!("{deepest}/d").as_bytes(), meta(0))), Code::LimitExceeded);
        let edited = editor.finish().unwrap();
        assert_eq!(batch.distance(tree, edited).unwrap().entries, 1);
        assert_eq!(view(&batch, edited).len(), MAX_DEPTH + 1);
        batch.verify_trees([edited]).unwrap();
    };
    std::thread::scope(|scope| {
        drop(std::thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, work))
    });
}

#[test]
fn bad_edits_are_refused() {
    let store = fixture();
    let batch = store.begin().unwrap();
    let base = with_files(&batch, None, &[("dir/file", b"x")]).unwrap();
    let refused = |bad: Edit| {
        let mut editor = Editor::new(&batch, Some(base)).unwrap();
        code(edit(&mut editor, bad).and_then(|()| editor.finish()))
    };
    let file = |path: &str, meta| Edit::File { path: ByteString::from(path), meta };
    for path in ["", "/a", "a/", "..", "dir/../a", "dir/.", "dir//a", "a\0", "dir/file/a"] {
        assert_eq!(refused(file(path, meta(0))), Code::InvalidArgument, "{path:?}");
    }
    assert_eq!(refused(file("missing/a", meta(0))), Code::NotFound);
    assert_eq!(refused(file(&"n".repeat(256), meta(0))), Code::LimitExceeded);
    assert_eq!(refused(file("a", meta(0o100_644))), Code::InvalidArgument);
    let xattrs = (0..5).map(|n| (ByteString::from(format!("user.{n}")), ByteString::from(vec![0; 1 << 16])));
    assert_eq!(refused(file("a", Meta { xattrs: xattrs.collect(), ..meta(0) })), Code::LimitExceeded);
    assert_eq!(refused(Edit::Hole(1)), Code::InvalidArgument);
    assert_eq!(refused(Edit::Remove { path: ByteString::new() }), Code::InvalidArgument);
    let (path, dir) = (ByteString::from("a"), ByteString::from("dir"));
    assert_eq!(refused(Edit::Link { path: path.clone(), to: dir.clone() }), Code::InvalidArgument);
    assert_eq!(refused(Edit::Touch { path: path.clone(), meta: meta(0) }), Code::NotFound);
    assert_eq!(refused(Edit::Graft { path, origin: Origin::Lower, source: dir }), Code::NotFound);
}

#[test]
fn grafts_cannot_multiply_a_tree() {
    let store = fixture();
    let batch = store.begin().unwrap();
    let multiply = |base| {
        let mut editor = Editor::new(&batch, Some(base))?;
        for name in 0..100 {
            let (path, source) = (ByteString::from(name.to_string()), ByteString::new());
            edit(&mut editor, Edit::Graft { path, origin: Origin::Previous, source })?;
        }
        editor.finish()
    };
    let start = with_files(&batch, None, &[("file", b"x")]).unwrap();
    assert_eq!(code(multiply(start).and_then(multiply).and_then(multiply)), Code::LimitExceeded);
}

#[test]
fn a_file_grafted_after_its_other_name_was_rewritten_changes_with_it() {
    let store = fixture();
    let batch = store.begin().unwrap();
    let mut editor =
        Editor::new(&batch, Some(with_files(&batch, None, &[("dir/a", b"old")]).unwrap())).unwrap();
    editor.link(b"b", b"dir/a").unwrap();
    let lower = editor.finish().unwrap();

    let mut editor = Editor::new(&batch, Some(lower)).unwrap().with_lower(lower);
    edit(&mut editor, Edit::Rewrite { path: ByteString::from("b"), meta: meta(0o600) }).unwrap();
    editor.data(b"new").unwrap();
    let (path, source) = (ByteString::from("moved"), ByteString::from("dir"));
    edit(&mut editor, Edit::Remove { path: source.clone() }).unwrap();
    edit(&mut editor, Edit::Graft { path, origin: Origin::Lower, source }).unwrap();
    let tree = editor.finish().unwrap();
    assert_eq!(cat(&batch, tree, "moved/a"), b"new");
    assert_eq!(view(&batch, tree)[&b"moved/a"[..]].2, b"b");
}

#[test]
fn paths_resolve_as_in_the_kernel() {
    let store = fixture();
    let batch = store.begin().unwrap();
    let mut editor =
        Editor::new(&batch, Some(with_files(&batch, None, &[("usr/bin/sh", b"")]).unwrap())).unwrap();
    for (path, target) in
        [("bin", "usr/bin"), ("usr/up", "../../../bin"), ("usr/abs", "/gone/x"), ("loop", "loop")]
    {
        editor
            .set(path.as_bytes(), Entry::special(meta(0o777), Special::Symlink(ByteString::from(target))))
            .unwrap();
    }
    let cases = [
        ("/bin/sh", false, Ok("usr/bin/sh")),
        ("bin", false, Ok("bin")),
        ("bin", true, Ok("usr/bin")),
        ("bin/", false, Ok("usr/bin")),
        ("bin/..", false, Ok("usr")),
        ("usr/up/./new/er", true, Ok("usr/bin/new/er")),
        ("usr/abs", true, Ok("gone/x")),
        ("../..", true, Ok("")),
        ("loop", true, Err(libc::ELOOP)),
        ("bin/sh/x", true, Err(libc::ENOTDIR)),
    ];
    let outcome = |resolved: Result<Vec<u8>>| resolved.map_err(|error| error.errno.unwrap());
    for (path, follow, expected) in cases {
        assert_eq!(outcome(editor.resolve(path.as_bytes(), follow)), expected.map(Vec::from), "{path}");
    }
    let tree = editor.finish().unwrap();
    for (path, follow, expected) in cases {
        assert_eq!(outcome(batch.resolve(tree, path.as_bytes(), follow)), expected.map(Vec::from), "{path}");
    }
}

#[test]
fn the_paths_of_changed_hard_links_take_bounded_memory() {
    let store = fixture();
    let batch = store.begin().unwrap();
    let mut editor = Editor::new(&batch, Some(with_files(&batch, None, &[("file", b"")]).unwrap())).unwrap();
    (0..1100).for_each(|name| editor.link(name.to_string().as_bytes(), b"file").unwrap());
    let mut tree = editor.finish().unwrap();
    for _ in 0..1000 {
        let mut editor = Editor::new(&batch, None).unwrap();
        editor.set(&[b'd'; MAX_NAME], batch.root(tree).unwrap()).unwrap();
        tree = editor.finish().unwrap();
    }
    let mut editor = Editor::new(&batch, None).unwrap();
    editor.set(b"deep", batch.root(tree).unwrap()).unwrap();
    let path = format!("deep/{}file", format!("{}/", "d".repeat(MAX_NAME)).repeat(1000));
    edit(&mut editor, Edit::Touch { path: ByteString::from(path), meta: meta(0) }).unwrap();
    assert_eq!(code(editor.finish()), Code::LimitExceeded);
}
