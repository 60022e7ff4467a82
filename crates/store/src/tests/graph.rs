use jiff::SignedDuration;

use super::*;

fn in_hours(hours: i64) -> Timestamp {
    Timestamp::now() + SignedDuration::from_hours(hours)
}

fn ids(nodes: Result<Vec<Node>>) -> Vec<NodeId> {
    nodes.unwrap().iter().map(|node| node.id).collect()
}

fn thin(store: &Store, hours: i64) -> marcot_api::Collected {
    store.write(|catalog| catalog.thin(None, in_hours(hours))).unwrap()
}

fn history_size(store: &Store) -> (u64, u64) {
    store.read(|catalog| catalog.history_size("box")).unwrap()
}

#[test]
fn references_resolve() {
    let store = fixture();
    let base = create(&store, "box", None);
    let nodes: Vec<_> = (0..17).map(|n| commit(&store, "box", &[n]).id).collect();
    store.write(|catalog| catalog.set_tag("v1", nodes[3], false)).unwrap();
    let id = nodes[5].to_string();
    let good = [
        ("box", nodes[16]),
        ("box~2", nodes[14]),
        ("box~~3", nodes[12]),
        ("box~17", base),
        ("box@base", base),
    ];
    for (reference, node) in
        good.into_iter().chain([("v1~0", nodes[3]), (&id, nodes[5]), (&id[..11], nodes[5])])
    {
        assert_eq!(resolve(&store, reference).unwrap(), node, "{reference}");
    }
    for reference in ["box~18", "nothing", "v1@base", "é", &format!("{id}0")] {
        let error = resolve(&store, reference).unwrap_err();
        assert!(error.code == Code::NotFound && error.hint.is_some(), "{reference}");
    }
    for reference in ["", "~1", "box~x", "box@head"] {
        assert_eq!(code(resolve(&store, reference)), Code::InvalidArgument, "{reference}");
    }
    // More nodes than digits.
    assert!((0..16).any(|digit| {
        resolve(&store, &format!("{digit:x}")).is_err_and(|error| error.code == Code::Ambiguous)
    }));
}

#[test]
fn sandboxes_and_tags_share_one_set_of_valid_names() {
    let store = fixture();
    let base = create(&store, "box", None);
    let node = commit(&store, "box", b"").id;
    let tag = |name: &str, node, force| store.write(|catalog| catalog.set_tag(name, node, force));
    tag("v1", base, false).and(tag("v1", base, false)).and(tag(&"n".repeat(128), base, false)).unwrap();
    assert_eq!(code(tag("v1", node, false)), Code::AlreadyExists);
    assert_eq!(code(tag("box", node, true)), Code::AlreadyExists);
    tag("v1", node, true).unwrap();
    for name in ["", "-a", ".a", "a/b", "a~1", "é", &"n".repeat(129)] {
        assert_eq!(code(tag(name, node, true)), Code::InvalidArgument, "{name}");
    }
    for name in ["v1", "box"] {
        let row =
            SandboxRow { id: "other".into(), name: name.into(), base, head: base, record: String::new() };
        assert_eq!(code(store.write(|catalog| catalog.add_sandbox(&row))), Code::AlreadyExists);
    }
    let described = store.read(|catalog| catalog.describe(&catalog.node(node)?)).unwrap();
    assert_eq!((described.tags, described.heads), (vec!["v1".into()], vec!["box".into()]));
}

#[test]
fn deleting_a_node_joins_its_children_to_its_parent() {
    let store = fixture();
    let base = create(&store, "box", None);
    let [first, middle, undone] = [1, 2, 3].map(|n| commit(&store, "box", &[n]).id);
    store.write(|catalog| catalog.set_head("box", middle)).unwrap();
    let head = commit(&store, "box", b"").id;
    let check = |catalog: &Catalog| {
        assert_eq!(catalog.merge_base(head, undone)?, Some(middle));
        assert_eq!(
            [code(catalog.delete_node(head)), code(catalog.delete_node(base))],
            [Code::InvalidState; 2]
        );
        catalog.delete_node(middle)?;
        assert_eq!(catalog.merge_base(head, undone)?, Some(first));
        assert_eq!(ids(catalog.children(first)), [head, undone]);
        assert_eq!(ids(catalog.ancestors(&[head], None)), [head, first, base]);
        assert_eq!(ids(catalog.ancestors(&[undone, head], Some(2))), [head, undone]);
        assert_eq!(ids(catalog.family(undone)), [head, undone, first, base]);
        Ok(())
    };
    store.write(check).unwrap();
}

#[test]
fn old_history_thins_out_on_a_logarithmic_scale_and_machines_go_first() {
    let store = fixture();
    create(&store, "box", None);
    let nodes: Vec<_> =
        (0..900).map(|n| try_commit(&store, "box", &noise(n, 8), Some(b"ram")).unwrap()).collect();
    create(&store, "fork", Some(nodes[11].id));
    let facts = facts(NodeKind::Snapshot, 0);
    let Node { id, tree, image, .. } = nodes[17];
    let protect = |catalog: &Catalog| {
        catalog.set_tag("v1", nodes[13].id, false)?;
        catalog.set_redo("box", &[nodes[15].id])?;
        catalog.add_node(NewNode {
            parents: vec![id],
            tree,
            image,
            machine: None,
            sandbox: "box".into(),
            facts,
        })
    };
    let snapshot = store.write(protect).unwrap();
    assert_eq!(thin(&store, 0), Default::default());

    assert!(thin(&store, 2).nodes > 700);
    assert_eq!(thin(&store, 2), Default::default());
    let left = store.read(|catalog| catalog.ancestors(&[nodes[899].id], None)).unwrap();
    let count = |range: std::ops::Range<usize>, machine: bool| {
        let kept = |id| left.iter().any(|node| node.id == id && (!machine || node.machine.is_some()));
        nodes[range].iter().filter(|node| kept(node.id)).count()
    };
    assert_eq!((count(801..900, false), count(870..900, true)), (99, 30));
    for range in [700..800, 500..700, 100..500] {
        assert!((11..=14).contains(&count(range.clone(), false)), "{range:?}");
        assert!((1..=3).contains(&count(range.clone(), true)), "{range:?}");
    }
    assert!([11, 13, 15, 17].iter().all(|&n| count(n..n + 1, true) == 1) && has_node(&store, snapshot.id));
    assert_eq!(left.last().unwrap().facts.kind, NodeKind::Base);
    assert_eq!(history_size(&store).0, left.len() as u64 + 1);
}

#[test]
fn thinning_to_a_size_drops_machines_and_then_files() {
    let store = fixture();
    create(&store, "box", None);
    let nodes =
        (0..20).map(|n| try_commit(&store, "box", &noise(n, 10_000), Some(&noise(!n, 50_000))).unwrap());
    let nodes: Vec<_> = nodes.collect();
    store.write(|catalog| catalog.set_tag("v1", nodes[2].id, false)).unwrap();
    assert!(history_size(&store).1 > 1_200_000);

    let thinned = store.thin_to("box", 500_000).unwrap();
    assert!(
        thinned.nodes == 0 && thinned.machines > 10 && (440_000..=500_000).contains(&history_size(&store).1)
    );
    assert!(store.thin_to("box", 200_000).unwrap().nodes > 8 && history_size(&store).1 <= 200_000);
    assert!(has_node(&store, nodes[18].id) && nodes[3..12].iter().any(|node| has_node(&store, node.id)));
    store.thin_to("box", 0).unwrap();
    assert_eq!(history_size(&store).0, 3);
    assert!((120_000..125_000).contains(&history_size(&store).1));
    store.gc().unwrap();
    assert_sound(&store);
}

#[test]
fn bytes_that_a_deleted_node_added_count_for_as_long_as_they_are_used() {
    let store = fixture();
    create(&store, "box", None);
    let first = commit(&store, "box", &noise(0, 50_000));
    commit(&store, "box", b"gone for a while");
    let again = commit(&store, "box", &noise(0, 50_000));
    assert_eq!(again.facts.size, Size(0));
    store.write(|catalog| catalog.delete_node(first.id)).unwrap();
    assert!(history_size(&store).1 > 50_000);
    store.gc().unwrap();
    assert!(history_size(&store).1 > 50_000);

    commit(&store, "box", b"gone for good");
    store.write(|catalog| catalog.delete_node(again.id)).unwrap();
    store.gc().unwrap();
    assert!(history_size(&store).1 < 1000);
}

#[test]
fn what_a_removed_sandbox_left_stays_a_day_unless_something_reaches_it() {
    let store = fixture();
    let base = create(&store, "box", None);
    let [tagged, forked, last] = [1, 2, 3].map(|n| commit(&store, "box", &[n]).id);
    create(&store, "fork", Some(forked));
    create(&store, "loser", Some(forked));
    let loser = commit(&store, "loser", b"lost").id;
    let remove = |catalog: &Catalog| {
        catalog.set_tag("v1", tagged, false)?;
        catalog.remove_sandbox("box", false)?;
        catalog.remove_sandbox("loser", false)?;
        assert_eq!(ids(catalog.removed(None)), [loser, last]);
        assert_eq!(ids(catalog.removed(Some("box"))), [last]);
        catalog.adopt(&[loser], "fork")
    };
    store.write(remove).unwrap();
    assert_eq!(thin(&store, 23).nodes, 0);
    assert_eq!(thin(&store, 25).nodes, 1);
    assert_eq!(ids(store.read(Catalog::all_nodes)), [loser, forked, tagged, base]);

    store.write(|catalog| catalog.remove_sandbox("fork", true)).unwrap();
    assert!(!has_node(&store, loser));
    thin(&store, 25);
    assert_eq!(ids(store.read(Catalog::all_nodes)), [tagged, base]);
}

#[test]
fn purged_nodes_go_with_the_last_fork_that_needs_them() {
    let store = fixture();
    create(&store, "box", None);
    let node = commit(&store, "box", b"x").id;
    create(&store, "fork", Some(node));
    store.write(|catalog| catalog.remove_sandbox("box", true)).unwrap();
    assert!(has_node(&store, node));
    store.write(|catalog| catalog.remove_sandbox("fork", true)).unwrap();
    assert_eq!(store.read(Catalog::node_count).unwrap(), 0);
}
