//! What a guest sends on an allowed connection, in which the gateway looks for the names of TLS and HTTP. The
//! names must not depend on the pieces in which it arrives.

use marcot_gateway::Claim;
use marcot_gateway::inspect::{Inspector, Seen};

use crate::{SEPARATOR, split};

/// A `ClientHello` with a name and one algorithm for signatures.
fn hello() -> Vec<u8> {
    let sized = |parts: &[&[u8]]| {
        let body = parts.concat();
        [&u16::try_from(body.len()).unwrap().to_be_bytes(), &body[..]].concat()
    };
    let name = sized(&[&sized(&[b"\0", &sized(&[b"example.com"])])]);
    let extensions = sized(&[b"\0\0", &name, b"\0\x0d\0\x04\0\x02\x04\x03"]);
    let hello = sized(&[b"\x03\x03", &[0; 33], b"\0\x02\xc0\x2b\x01\0", &extensions]);
    [&b"\x16\x03\x01"[..], &sized(&[b"\x01\0", &hello])].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let http: [&[u8]; 3] = [
        b"POST /a HT",
        b"TP/1.1\r\nHost: a.example:80\r\nContent-Length: 2\r\n\r\nxyPUT http://b/ HTTP/1.1\r\nHost: b\r\nTransfer-",
        b"Encoding: chunked\r\n\r\n1;x\r\na\r\n0\r\nSum: 1\r\n\r\nGET / HTTP/1.0\nHost: [::1]\nUpgrade: x\n\n",
    ];
    vec![http.join(SEPARATOR), [&hello()[..20], &hello()[20..]].join(SEPARATOR)]
}

fn names(port: u16, pieces: &[&[u8]]) -> Vec<String> {
    let (mut inspector, mut pending, mut claims) = (Inspector::new(port), Vec::new(), Vec::new());
    for (number, piece) in (1..).zip(pieces) {
        pending.extend_from_slice(piece);
        while !pending.is_empty() {
            let (taken, claim) = match inspector.look(&pending, number == pieces.len()) {
                Seen::Nothing => break,
                Seen::More(count) => (count, None),
                Seen::Unfinished => (pending.len(), None),
                Seen::Tls(claim) | Seen::Other(claim) => (pending.len(), Some(claim)),
                Seen::Request(request) => (request.length, Some(request.claim)),
            };
            assert!(taken > 0, "it would never get any further");
            pending.drain(..taken);
            claims.extend(claim);
        }
    }
    assert_eq!(pending, b"", "bytes are left waiting at the end");
    claims
        .into_iter()
        .filter_map(|claim| if let Claim::Name(name) = claim { Some(name) } else { None })
        .collect()
}

pub fn run(input: &[u8]) -> bool {
    let pieces = split(input);
    let whole = names(443, &[&pieces.concat()]);
    assert_eq!([names(443, &pieces), names(8080, &pieces)], [&whole[..]; 2]);
    !whole.is_empty()
}
