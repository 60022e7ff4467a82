//! The lines of a history, one lane for each branch.

use std::collections::HashSet;

pub struct Row<'a> {
    pub id: &'a str,
    pub parents: &'a [String],
    pub mark: String,
    pub text: String,
}

/// Draws rows that come before their parents. A line to a parent that is not listed is left out.
pub fn draw(rows: &[Row]) -> String {
    let mut coming: HashSet<&str> = rows.iter().map(|row| row.id).collect();
    // What each lane leads to.
    let mut lanes: Vec<Option<&str>> = Vec::new();
    let mut text = String::new();
    for row in rows {
        coming.remove(row.id);
        let mut arriving = (0..lanes.len()).filter(|&lane| lanes[lane] == Some(row.id));
        let (first, joining): (_, Vec<_>) = (arriving.next(), arriving.collect());
        let own = first.unwrap_or_else(|| free_lane(&mut lanes, 0));
        text += &junction(&lanes, own, &joining, ['╯', '┴']);
        joining.iter().for_each(|&lane| lanes[lane] = None);
        while lanes.len() > own + 1 && lanes.last() == Some(&None) {
            lanes.pop();
        }

        for (lane, leads_to) in lanes.iter().enumerate() {
            text += if lane == own { &row.mark } else { leads_to.map_or(" ", |_| "│") };
            text.push(' ');
        }
        text += &row.text;
        text.push('\n');

        let mut parents = row.parents.iter().map(String::as_str).filter(|parent| coming.contains(parent));
        lanes[own] = parents.next();
        let mut leaving = Vec::new();
        for parent in parents {
            let lane = free_lane(&mut lanes, own);
            lanes[lane] = Some(parent);
            leaving.push(lane);
        }
        text += &junction(&lanes, own, &leaving, ['╮', '┬']);
    }
    text
}

fn free_lane(lanes: &mut Vec<Option<&str>>, from: usize) -> usize {
    (from..lanes.len()).find(|&lane| lanes[lane].is_none()).unwrap_or_else(|| {
        lanes.push(None);
        lanes.len() - 1
    })
}

/// A line that ties `others`, which lie to the right of `own`, to it.
fn junction(lanes: &[Option<&str>], own: usize, others: &[usize], [corner, tee]: [char; 2]) -> String {
    let Some(&last) = others.last() else { return String::new() };
    let mut line = String::new();
    for (lane, leads_to) in lanes.iter().enumerate() {
        let filler = if (own..last).contains(&lane) { '─' } else { ' ' };
        line.push(match leads_to {
            _ if lane == own => '├',
            _ if lane == last => corner,
            _ if others.contains(&lane) => tee,
            Some(_) => '│',
            None => filler,
        });
        line.push(filler);
    }
    format!("{}\n", line.trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a node's letter and then its parents'.
    fn drawn(history: &str) -> Vec<String> {
        let nodes: Vec<(&str, Vec<String>)> = history
            .split(' ')
            .map(|word| (&word[..1], word[1..].chars().map(String::from).collect()))
            .collect();
        let rows: Vec<_> = nodes
            .iter()
            .map(|(id, parents)| Row { id, parents, mark: "*".into(), text: id.to_string() })
            .collect();
        draw(&rows).lines().map(String::from).collect()
    }

    #[test]
    fn a_straight_history_is_one_lane() {
        assert_eq!(drawn("cb ba a"), ["* c", "* b", "* a"]);
    }

    #[test]
    fn branches_join_at_their_fork_point() {
        assert_eq!(drawn("da ca ba a"), ["* d", "│ * c", "│ │ * b", "├─┴─╯", "* a"]);
    }

    #[test]
    fn a_merge_opens_a_lane() {
        assert_eq!(drawn("dbc ca ba a"), ["* d", "├─╮", "│ * c", "* │ b", "├─╯", "* a"]);
    }

    #[test]
    fn a_line_passes_behind_another_lane() {
        assert_eq!(drawn("eb da cb ba a"), ["* e", "│ * d", "│ │ * c", "├─│─╯", "* │ b", "├─╯", "* a"]);
    }

    #[test]
    fn a_parent_that_is_not_listed_holds_no_lane() {
        assert_eq!(drawn("cx byz"), ["* c", "* b"]);
    }
}
