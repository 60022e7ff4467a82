//! Talks with a running command.
//!
//!     cargo run -p marcot --example stream

use marcot::Client;

#[tokio::main(flavor = "current_thread")]
async fn main() -> marcot::Result<()> {
    let sandbox = Client::from_env()?.create("builtin:busybox").await?;
    let mut job = sandbox.sh("while read sum; do echo $((sum)); done").stdin(true).spawn().await?;
    for (sum, expected) in [("1 + 2", "3\n"), ("6 * 7", "42\n")] {
        job.write(format!("{sum}\n")).await?;
        let answer = job.next().await.expect("the command is still running").data;
        print!("{sum} = {}", String::from_utf8_lossy(&answer));
        assert_eq!(answer, expected);
    }
    job.close_stdin().await;
    println!("exit code {:?}", job.wait().await?.exit_code);
    sandbox.remove().await
}
