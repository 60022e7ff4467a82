//! Keeps replies short.

/// The start and the end of a stream of any length.
pub struct Clip {
    /// For each of the two.
    room: usize,
    head: Vec<u8>,
    tail: Vec<u8>,
    total: u64,
}

fn starts_a_character(byte: &u8) -> bool {
    byte & 0xc0 != 0x80
}

impl Clip {
    pub fn new(limit: usize) -> Clip {
        Clip { room: limit / 2, head: Vec::new(), tail: Vec::new(), total: 0 }
    }

    pub fn push(&mut self, data: &[u8]) {
        self.total += data.len() as u64;
        let (head, tail) = data.split_at(data.len().min(self.room - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend_from_slice(&tail[tail.len().saturating_sub(self.room)..]);
        self.tail.drain(..self.tail.len().saturating_sub(self.room));
    }

    /// The cut falls between lines if that costs little, and else between characters.
    pub fn text(&self) -> String {
        let Clip { head, tail, room, total } = self;
        if *total == (head.len() + tail.len()) as u64 {
            return String::from_utf8_lossy(&[&head[..], tail].concat()).into();
        }
        let end = head.iter().rposition(|byte| *byte == b'\n').filter(|at| *at > room / 2).map(|at| at + 1);
        let start = tail.iter().position(|byte| *byte == b'\n').filter(|at| *at < room / 2).map(|at| at + 1);
        let head = &head[..end.or(head.iter().rposition(starts_a_character)).unwrap_or(head.len())];
        let tail = &tail[start.or(tail.iter().position(starts_a_character)).unwrap_or(0)..];
        let cut = total - (head.len() + tail.len()) as u64;
        let [head, tail] = [head, tail].map(String::from_utf8_lossy);
        format!("{}\n[… {cut} bytes cut …]\n{tail}", head.strip_suffix('\n').unwrap_or(&head))
    }
}

pub fn clip(text: &str, limit: usize) -> String {
    let mut clip = Clip::new(limit);
    clip.push(text.as_bytes());
    clip.text()
}

/// The start of a text, on one line.
pub fn brief(text: &str) -> String {
    const MOST: usize = 100;
    let start: String = text.chars().take(MOST).map(|c| if c.is_control() { ' ' } else { c }).collect();
    if text.chars().nth(MOST).is_some() { start + "…" } else { start }
}

pub fn short(node: &str) -> &str {
    node.get(..12).unwrap_or(node)
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_just_fits_is_whole() {
        assert_eq!(clip("a€€b", 8), "a€€b");
    }

    #[test]
    fn the_cut_falls_between_lines_and_is_counted() {
        let mut clip = Clip::new(20);
        (10..50).for_each(|number| clip.push(format!("{number}\n").as_bytes()));
        assert_eq!(clip.text(), "10\n11\n12\n[… 102 bytes cut …]\n47\n48\n49\n");
    }

    #[test]
    fn the_cut_splits_no_character() {
        assert_eq!(clip(&"€".repeat(10), 8), "€\n[… 24 bytes cut …]\n€");
    }
}
