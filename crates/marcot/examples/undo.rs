//! Breaks a sandbox, undoes that, and tries two things side by side in forks.
//!
//!     cargo run -p marcot --example undo

use marcot::Client;

#[tokio::main(flavor = "current_thread")]
async fn main() -> marcot::Result<()> {
    let sandbox = Client::from_env()?.create("builtin:busybox").workdir("/work").await?;
    sandbox.write("greeting", "hello\n").await?;

    sandbox.exec(["rm", "-rf", "/bin", "/work"]).await?;
    println!("{} paths are gone", sandbox.diff().await?.len());
    sandbox.undo().await?;

    let forks = sandbox.fork(2).await?;
    let (loud, long) = tokio::try_join!(forks[0].sh("tr a-z A-Z <greeting"), forks[1].sh("wc -c <greeting"))?;
    print!("{}{}", loud.stdout, long.stdout);
    assert_eq!((&*loud.stdout, &*long.stdout), ("HELLO\n", "6\n"));
    Ok(())
}
