//! Where blocking work runs. Each kind of work has its own places, so that cheap work never waits behind costly work.
//! All but short bodies run at a low priority, so that they take little from the engine and the streams.

use std::sync::Arc;

use shardwright_engine::Priority;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::ApiError;

/// Templates and schemas are compiled by recursion.
pub const STACK_BYTES: usize = 16 << 20;

pub struct Pools {
    /// These three parse, template and tokenize.
    pub short_bodies: Pool,
    pub long_bodies: Pool,
    pub huge_bodies: Pool,
    /// These two compile.
    pub quick_grammars: Pool,
    pub slow_grammars: Pool,
    pub quick_bitmasks: Pool,
    pub slow_bitmasks: Pool,
    pub long_replies: Pool,
}

impl Pools {
    pub fn new() -> std::io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (normal, low, idle) = (&Handle::current(), threads(Priority::Low)?, threads(Priority::Idle)?);
        let pool =
            |threads: &Handle, places| Pool { threads: threads.clone(), places: Arc::new(Semaphore::new(places)) };
        Ok(Self {
            short_bodies: pool(normal, (cores / 2).clamp(2, 8)),
            long_bodies: pool(low, (cores / 4).clamp(1, 4)),
            huge_bodies: pool(idle, (cores / 8).clamp(1, 2)),
            quick_grammars: pool(low, (cores / 4).clamp(2, 4)),
            slow_grammars: pool(idle, 1),
            // The plan's reserve for the server covers the scratch memory of four bitmasks at once.
            quick_bitmasks: pool(low, (cores / 2).clamp(2, 3)),
            slow_bitmasks: pool(idle, 1),
            long_replies: pool(low, (cores / 4).clamp(1, 4)),
        })
    }
}

/// A runtime of which only the blocking threads are used. It lasts until the process ends.
fn threads(priority: Priority) -> std::io::Result<&'static Handle> {
    let mut builder = Builder::new_current_thread();
    builder.thread_name("background").thread_stack_size(STACK_BYTES).on_thread_start(move || priority.apply());
    Ok(Box::leak(Box::new(builder.build()?)).handle())
}

#[derive(Clone)]
pub struct Pool {
    threads: Handle,
    places: Arc<Semaphore>,
}

/// A place in a pool.
pub struct Place {
    threads: Handle,
    permit: OwnedSemaphorePermit,
}

impl Pool {
    /// Waits in line. Dropping the future leaves the line.
    pub async fn enter(&self) -> Result<Place, ApiError> {
        let permit = self.places.clone().acquire_owned().await.map_err(ApiError::internal)?;
        Ok(Place { threads: self.threads.clone(), permit })
    }

    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
        self.enter().await?.run(work).await
    }
}

impl Place {
    pub async fn run<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
        let Self { threads, permit } = self;
        threads.spawn_blocking(move || (work(), drop(permit)).0).await.map_err(ApiError::internal)
    }
}
