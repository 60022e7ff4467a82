//! What a guest has reached.

use console::{StyledObject, style};
use marcot::api::{Contact, EgressVerdict, Size};

use super::line;

pub fn verdict(verdict: EgressVerdict) -> StyledObject<EgressVerdict> {
    match verdict {
        EgressVerdict::Allowed => style(verdict).green(),
        EgressVerdict::Denied => style(verdict).red(),
        _ => style(verdict).yellow(),
    }
}

pub fn place(host: &str, port: Option<u16>) -> String {
    match port {
        Some(port) if host.contains(':') => format!("[{}]:{port}", line(host)),
        Some(port) => format!("{}:{port}", line(host)),
        None => line(host),
    }
}

/// A node's requests, one a line.
pub fn contacts(contacts: &[Contact]) -> String {
    let row = |it: &Contact| {
        let notes = [
            it.detail.as_ref().map(line),
            (it.count > 1).then(|| format!("{} times", it.count)),
            (it.sent + it.received > 0).then(|| format!("{} out, {} in", Size(it.sent), Size(it.received))),
        ];
        let notes = Vec::from_iter(notes.into_iter().flatten()).join("; ");
        let text =
            format!("  {:7}  {:4}  {}  {notes}", verdict(it.verdict), it.kind, place(&it.host, it.port));
        format!("{}\n", text.trim_end())
    };
    contacts.iter().map(row).collect()
}
