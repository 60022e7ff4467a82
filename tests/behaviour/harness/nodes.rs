//! Making and reading nodes.

use super::{ExecResult, Node, Sandbox, Shown, World};

impl Sandbox<'_> {
    /// Runs a script, and returns its node.
    #[track_caller]
    pub fn node(&self, script: &str) -> String {
        let result: ExecResult = self.exec("", script).data();
        assert_eq!((&*result.stderr, result.capture_error), ("", None));
        result.node.unwrap()
    }
}

impl World {
    #[track_caller]
    pub fn fork(&self, reference: &str, options: &str) -> Sandbox<'_> {
        let name = self.name();
        self.marcot(["fork", reference, "--name", &name]).args(options).ok();
        self.named(&name)
    }

    #[track_caller]
    pub fn node(&self, reference: &str) -> Node {
        self.marcot(["show", "--name-status", reference]).data::<Shown>().node
    }

    /// A file below `/work` in a node.
    #[track_caller]
    pub fn cat(&self, reference: &str, path: &str) -> String {
        self.marcot(["cat", &format!("{reference}:/work/{path}")]).ok()
    }

    /// The lines of `marcot diff --name-status WORDS`, such as `A /work/file`.
    #[track_caller]
    pub fn changes(&self, words: &str) -> Vec<String> {
        let text = self.marcot("diff --name-status").args(words).ok();
        text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    }

    /// Makes every node of the home 25 hours older, as retention sees it.
    pub fn let_a_day_pass(&self) {
        let catalog = rusqlite::Connection::open(self.home().join("store/catalog")).unwrap();
        catalog
            .execute("UPDATE nodes SET created = created - ?1, expires = expires - ?1", [25 * 3600])
            .unwrap();
    }
}
