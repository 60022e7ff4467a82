//! The native half of the Python SDK.
//!
//! Nothing here blocks or calls into Python. Python polls a [`Pending`] and waits on its descriptor, which
//! serves threads and asyncio alike, holds no GIL meanwhile, and leaves signals to the interpreter.

use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use marcot_bridge::Item;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rustix::event::{EventfdFlags, eventfd};

#[pyclass(frozen)]
struct Client(marcot_bridge::Client);

#[pymethods]
impl Client {
    #[new]
    #[pyo3(signature = (home, host, token, on))]
    fn new(home: Option<&str>, host: Option<&str>, token: Option<&str>, on: Option<&str>) -> Client {
        Client(marcot_bridge::Client::new(home, host, token, on))
    }

    fn start(&self, operation: String, arguments: String) -> Call {
        Call(self.0.start(operation, arguments).into())
    }
}

#[pyclass(frozen)]
struct Call(Arc<marcot_bridge::Call>);

#[pymethods]
impl Call {
    fn next(&self) -> PyResult<Pending> {
        let call = self.0.clone();
        Pending::new(async move { call.next().await })
    }

    fn outcome(&self) -> PyResult<Pending> {
        let call = self.0.clone();
        Pending::new(async move { call.outcome().await })
    }

    #[pyo3(signature = (json, data))]
    fn send(&self, json: String, data: Option<&[u8]>) -> PyResult<Pending> {
        let (call, input) = (self.0.clone(), Item { json, data: data.map(|data| data.to_vec().into()) });
        Pending::new(async move { call.send(input).await })
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

/// Readable once the future is worth polling again.
struct Bell(OwnedFd);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

#[pyclass(frozen)]
struct Pending {
    future: Mutex<Option<Pin<Box<dyn Future<Output = Item> + Send>>>>,
    bell: Arc<Bell>,
}

impl Pending {
    fn new(future: impl Future<Output = Item> + Send + 'static) -> PyResult<Pending> {
        let bell =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(std::io::Error::from)?;
        Ok(Pending { future: Mutex::new(Some(Box::pin(future))), bell: Arc::new(Bell(bell)) })
    }
}

#[pymethods]
impl Pending {
    fn poll<'py>(&self, py: Python<'py>) -> Option<(String, Option<Bound<'py, PyBytes>>)> {
        let _ = rustix::io::read(&self.bell.0, &mut [0; 8]);
        let waker = Waker::from(self.bell.clone());
        let mut future = self.future.lock().unwrap_or_else(PoisonError::into_inner);
        let Poll::Ready(item) = future.as_mut()?.as_mut().poll(&mut Context::from_waker(&waker)) else {
            return None;
        };
        *future = None;
        Some((item.json, item.data.map(|data| PyBytes::new(py, &data))))
    }

    fn fileno(&self) -> i32 {
        self.bell.0.as_raw_fd()
    }

    /// Gives up its place in the queue now, since a traceback may keep the object for long.
    fn close(&self) {
        *self.future.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

#[pyfunction]
fn use_program(path: std::path::PathBuf) {
    marcot_bridge::use_program(path);
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Client>()?;
    module.add_class::<Call>()?;
    module.add_class::<Pending>()?;
    module.add_function(wrap_pyfunction!(use_program, module)?)
}
