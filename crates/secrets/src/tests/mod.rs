//! The sources against real files, programs and Vault; the proxy between hyper's client and server.

mod proxy;
mod sources;

fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(std::time::Duration::from_secs(120), test).await.unwrap() })
}

#[test]
fn placeholders_never_change() {
    assert_eq!(crate::placeholder("TOKEN"), "marcot_secret_TOKEN_4c649af9");
}
