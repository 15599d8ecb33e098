//! Where blocking work runs. Each kind of work has its own places, so that cheap work never waits behind costly work.
//! All but short bodies run at a low priority, so that they take little from the engine and the streams.

use std::sync::Arc;

use tokio::runtime::{Builder, Handle};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::ApiError;

/// On a busy core, a thread of this priority gets a tenth of the time.
pub const NICENESS: i32 = 10;
/// Templates and schemas are compiled by recursion.
pub const STACK_BYTES: usize = 16 << 20;

pub struct Pools {
    /// These two parse, template and tokenize.
    pub short_bodies: Pool,
    pub long_bodies: Pool,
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
        // On Linux, a priority belongs to a thread. If it cannot be lowered, the work is still done.
        let lower_priority = || _ = rustix::process::setpriority_process(None, NICENESS);
        let mut builder = Builder::new_current_thread();
        builder.thread_name("background").thread_stack_size(STACK_BYTES).on_thread_start(lower_priority);
        // Only its blocking threads are used. They serve until the process ends.
        let background = Box::leak(Box::new(builder.build()?)).handle();
        let pool =
            |threads: &Handle, places| Pool { threads: threads.clone(), places: Arc::new(Semaphore::new(places)) };
        Ok(Self {
            short_bodies: pool(&Handle::current(), (cores / 2).clamp(2, 8)),
            long_bodies: pool(background, (cores / 4).clamp(2, 4)),
            quick_grammars: pool(background, (cores / 4).clamp(2, 4)),
            slow_grammars: pool(background, 1),
            // The plan's reserve for the server covers the scratch memory of four bitmasks at once.
            quick_bitmasks: pool(background, (cores / 2).clamp(2, 3)),
            slow_bitmasks: pool(background, 1),
            long_replies: pool(background, (cores / 4).clamp(1, 4)),
        })
    }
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
