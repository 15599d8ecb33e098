//! Where blocking work runs. Each kind of work has its own places, so that cheap work never waits behind costly work.
//! All but short bodies run at a low priority, so that they take little from the engine and the streams.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use shardwright_engine::Priority;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::error::ApiError;

/// Templates and schemas are compiled by recursion.
pub const STACK_BYTES: usize = 16 << 20;
/// An idle thread is starved if it does not get this much CPU time, which is a few of the kernel's slices,
const PROBE_CPU_TIME: Duration = Duration::from_millis(10);
/// within this long.
const PROBE_TIMEOUT: Duration = Duration::from_millis(250);
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Pools {
    /// These three parse, template and tokenize.
    pub short_bodies: Pool,
    pub long_bodies: Pool,
    pub huge_bodies: Pool,
    /// These two give grammars their first trial, by the length of their source.
    pub short_trials: Pool,
    pub long_trials: Pool,
    /// Compiles those that passed it.
    pub quick_grammars: Pool,
    /// Tries the others again, and compiles them.
    pub slow_grammars: Pool,
    pub quick_bitmasks: Pool,
    pub slow_bitmasks: Pool,
    pub long_replies: Pool,
}

impl Pools {
    pub fn new() -> std::io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = Arc::new(Threads {
            normal: Handle::current(),
            low: threads(Priority::Low)?,
            idle: threads(Priority::Idle)?,
            last_probe: Mutex::default(),
        });
        let pool =
            |priority, places| Pool { priority, threads: threads.clone(), places: Semaphore::new(places).into() };
        Ok(Self {
            short_bodies: pool(Priority::Normal, (cores / 2).clamp(2, 8)),
            long_bodies: pool(Priority::Low, (cores / 4).clamp(1, 4)),
            huge_bodies: pool(Priority::Idle, (cores / 8).clamp(1, 2)),
            short_trials: pool(Priority::Low, (cores / 4).clamp(1, 4)),
            long_trials: pool(Priority::Low, (cores / 8).clamp(1, 2)),
            quick_grammars: pool(Priority::Low, 2),
            slow_grammars: pool(Priority::Idle, 1),
            // The plan's reserve for the server covers the scratch memory of four bitmasks at once.
            quick_bitmasks: pool(Priority::Low, (cores / 2).clamp(2, 3)),
            slow_bitmasks: pool(Priority::Idle, 1),
            long_replies: pool(Priority::Low, (cores / 4).clamp(1, 4)),
        })
    }
}

#[derive(Clone)]
pub struct Pool {
    priority: Priority,
    threads: Arc<Threads>,
    places: Arc<Semaphore>,
}

/// A place in a pool.
pub struct Place {
    /// The priority to work at.
    pub priority: Priority,
    permit: OwnedSemaphorePermit,
}

impl Pool {
    /// Waits in line. Dropping the future leaves the line.
    pub async fn enter(&self) -> Result<Place, ApiError> {
        let permit = self.places.clone().acquire_owned().await.map_err(ApiError::internal)?;
        let would_starve = matches!(self.priority, Priority::Idle) && self.threads.are_idle_ones_starved().await;
        Ok(Place { priority: if would_starve { Priority::Low } else { self.priority }, permit })
    }

    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
        let Place { priority, permit } = self.enter().await?;
        let threads = match priority {
            Priority::Normal => &self.threads.normal,
            Priority::Low => self.threads.low,
            Priority::Idle => self.threads.idle,
        };
        threads.spawn_blocking(move || (work(), drop(permit)).0).await.map_err(ApiError::internal)
    }
}

/// A thread cannot raise its priority again, so each priority has threads of its own.
struct Threads {
    normal: Handle,
    low: &'static Handle,
    idle: &'static Handle,
    /// When it was made, and whether it was starved.
    last_probe: Mutex<Option<(Instant, bool)>>,
}

impl Threads {
    /// The engine leaves gaps in its work, but other programs may leave none. An idle thread then gets 0.3% of a core.
    async fn are_idle_ones_starved(&self) -> bool {
        let mut last_probe = self.last_probe.lock().await;
        if let Some((_, is_starved)) = last_probe.filter(|(time, _)| time.elapsed() < PROBE_INTERVAL) {
            return is_starved;
        }
        let start = Instant::now();
        let spin = move || {
            let end = cpu_time() + PROBE_CPU_TIME;
            while cpu_time() < end && start.elapsed() < 2 * PROBE_TIMEOUT {}
        };
        let is_starved = timeout(PROBE_TIMEOUT, self.idle.spawn_blocking(spin)).await.is_err();
        last_probe.insert((Instant::now(), is_starved)).1
    }
}

/// A runtime of which only the blocking threads are used. It lasts until the process ends.
fn threads(priority: Priority) -> std::io::Result<&'static Handle> {
    let mut builder = Builder::new_current_thread();
    builder.thread_name("background").thread_stack_size(STACK_BYTES).on_thread_start(move || priority.apply());
    Ok(Box::leak(Box::new(builder.build()?)).handle())
}

/// Also returns the CPU time of `work`. At a low priority, the time on the clock would mostly measure the load.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = cpu_time();
    (work(), cpu_time().saturating_sub(start))
}

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}
