//! The log, on stderr. A thread of its own writes it, so that a full pipe costs lines and blocks nobody.

use std::io::{IsTerminal, Write};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use prometheus::IntCounter;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use crate::cli::LogFormat;

/// Thousands of lines.
const QUEUE_BYTES: usize = 1 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: Vec::new(), is_writing: false });
static CHANGED: Condvar = Condvar::new();
static DROPPED: OnceLock<IntCounter> = OnceLock::new();

struct Queue {
    lines: Vec<u8>,
    is_writing: bool,
}

pub fn start(format: LogFormat) {
    std::thread::spawn(write_lines);
    let on_terminal = std::io::stderr().is_terminal();
    let lines = tracing_subscriber::fmt::layer().with_writer(|| Enqueue).with_target(false);
    let lines = if format == LogFormat::Json || (format == LogFormat::Auto && !on_terminal) {
        lines.json().flatten_event(true).boxed()
    } else {
        lines.with_ansi(on_terminal).boxed()
    };
    let levels = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
    // The tokenizer traces the text that it is given, and no setting may put a prompt in the log.
    let without_prompts = filter_fn(|event| !event.target().starts_with("tokenizers"));
    tracing_subscriber::registry().with(lines).with(levels).with(without_prompts).init();
    // The default hook writes to stderr itself, and would block there.
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}\n{}", std::backtrace::Backtrace::capture())));
}

pub fn count_dropped_lines(counter: IntCounter) {
    let _ = DROPPED.set(counter);
}

/// Waits a while for the queued lines to be written. Call it before the process ends.
pub fn flush() {
    drop(CHANGED.wait_timeout_while(queue(), FLUSH_TIMEOUT, |queue| queue.is_writing || !queue.lines.is_empty()));
}

pub struct FlushOnDrop;

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        flush();
    }
}

/// Each `write` is one whole line.
struct Enqueue;

impl Write for Enqueue {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let mut queue = queue();
        if queue.lines.len() + line.len() <= QUEUE_BYTES {
            queue.lines.extend_from_slice(line);
            CHANGED.notify_all();
        } else if let Some(dropped) = DROPPED.get() {
            dropped.inc();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn write_lines() {
    loop {
        let mut waiting = queue();
        waiting.is_writing = false;
        CHANGED.notify_all();
        waiting = CHANGED.wait_while(waiting, |queue| queue.lines.is_empty()).unwrap_or_else(PoisonError::into_inner);
        waiting.is_writing = true;
        let lines = std::mem::take(&mut waiting.lines);
        drop(waiting);
        if let (Err(_), Some(dropped)) = (std::io::stderr().write_all(&lines), DROPPED.get()) {
            dropped.inc_by(lines.iter().filter(|byte| **byte == b'\n').count() as u64);
        }
    }
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
