//! The caller's terminal.

use std::io::{self, Read};

use marcot::api::{Code, Error, Result, Window};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};

/// The terminal's size, if there is one that knows it.
pub fn window() -> Option<Window> {
    [stdout(), stdin(), stderr()]
        .into_iter()
        .filter_map(|fd| termios::tcgetwinsize(fd).ok())
        .find(|size| size.ws_row > 0 && size.ws_col > 0)
        .map(|size| Window { rows: size.ws_row, columns: size.ws_col })
}

/// Keeps the terminal on stdin in raw mode while it lives.
pub struct Raw(Termios);

impl Raw {
    pub fn enter() -> io::Result<Raw> {
        let saved = termios::tcgetattr(stdin())?;
        // A panic aborts, and runs no destructor.
        let (restored, report) = (saved.clone(), std::panic::take_hook());
        std::panic::set_hook(Box::new(move |panic| {
            drop(Raw(restored.clone()));
            report(panic);
        }));
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Raw(saved))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // It fails only if the terminal has gone.
        _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Reads a line without echo. In raw mode Ctrl-C is a key, and so cannot leave the echo off.
pub fn read_secret(prompt: impl FnOnce()) -> Result<String> {
    let _raw = Raw::enter()?;
    prompt();
    let mut secret = Vec::new();
    for key in io::stdin().lock().bytes() {
        match key? {
            b'\r' | b'\n' => {
                return String::from_utf8(secret).map_err(|_| Error::invalid("that is not UTF-8"));
            }
            CTRL_C | CTRL_D => break,
            CTRL_U => secret.clear(),
            BACKSPACE | DELETE => while secret.pop().is_some_and(is_continuation) {},
            byte => secret.push(byte),
        }
    }
    Err(Error::new(Code::Interrupted, "no password was given"))
}

const CTRL_C: u8 = 0x03;
const CTRL_D: u8 = 0x04;
const BACKSPACE: u8 = 0x08;
const CTRL_U: u8 = 0x15;
const DELETE: u8 = 0x7f;

fn is_continuation(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}
