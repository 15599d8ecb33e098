//! The connection between the leader and one worker, from either end.
//!
//! Both ends send heartbeats from a thread of their own, so silence means that the other process is frozen or cut off.

use std::collections::VecDeque;
use std::io::{self, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use anyhow::Result;
use socket2::SockRef;

use super::frame;
use super::lobby::member_name;
use super::message::Message;
use crate::command::{Command, RankError, Reply};
use crate::executor::{Executor, Replies};
use crate::fault::Fault;
use crate::replica::remote_rank_name;
use crate::watchdog::{WATCH_INTERVAL, Watchdog};

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);

/// Called on the leader when a worker asks for a drain.
pub type OnDrain = Arc<dyn Fn() + Send + Sync>;

pub struct Peer {
    pub node_rank: u32,
    pub name: String,
    stream: TcpStream,
    /// Held while a frame is written.
    writing: Mutex<()>,
    /// The messages that the connection's own thread does not deal with.
    inbox: Mutex<mpsc::Receiver<Message>>,
    /// For each of a worker's ranks, who awaits its next replies, in order.
    awaited: Mutex<Vec<VecDeque<Replies>>>,
}

impl Peer {
    pub fn start(
        node_rank: u32,
        shards: usize,
        stream: TcpStream,
        watchdog: &Arc<Watchdog>,
        on_drain: OnDrain,
    ) -> Result<Arc<Self>> {
        stream.set_read_timeout(Some(silence_limit(watchdog)))?;
        // A write needs no timeout: after a silence, the connection is shut down.
        SockRef::from(&stream).set_tcp_user_timeout(None)?;
        let (name, (sender, inbox)) = (member_name(node_rank, &stream), mpsc::channel());
        let awaited = Mutex::new(vec![VecDeque::new(); shards]);
        let peer =
            Arc::new(Self { node_rank, name, stream, writing: Mutex::new(()), inbox: Mutex::new(inbox), awaited });

        let (reader, own) = (peer.clone(), watchdog.clone());
        std::thread::Builder::new().name(format!("group-read-{node_rank}")).spawn(move || {
            if let Err(error) = reader.read_all(&own, &sender, &*on_drain) {
                reader.give_up(&error, &own);
            }
        })?;
        let (writer, own) = (peer.clone(), watchdog.clone());
        std::thread::Builder::new().name(format!("group-beat-{node_rank}")).spawn(move || {
            while writer.write(&Message::Heartbeat(own.progress.own_heartbeats())).is_ok() {
                std::thread::sleep(HEARTBEAT_INTERVAL);
            }
        })?;
        Ok(peer)
    }

    /// Fails only if the message is too large. A broken connection is left to the thread that reads it, which may yet
    /// find there why the other end has gone.
    pub fn send(&self, message: &Message) -> Result<()> {
        match self.write(message) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn receive(&self, timeout: Duration) -> Option<Message> {
        lock(&self.inbox).recv_timeout(timeout).ok()
    }

    /// This end's, and the other's.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        Ok((self.stream.local_addr()?, self.stream.peer_addr()?))
    }

    fn write(&self, message: &Message) -> io::Result<()> {
        let frame = frame::encode(message)?;
        let _writing = lock(&self.writing);
        (&self.stream).write_all(&frame)
    }

    fn read_all(&self, watchdog: &Watchdog, inbox: &mpsc::Sender<Message>, on_drain: &dyn Fn()) -> io::Result<()> {
        let (mut stream, mut heartbeats) = (BufReader::new(&self.stream), 0);
        loop {
            match frame::read(&mut stream, frame::MAX_BYTES)? {
                Message::Heartbeat(count) if count == heartbeats => {}
                Message::Heartbeat(count) => {
                    heartbeats = count;
                    watchdog.progress.remote_heartbeat();
                }
                Message::Reply { rank, reply } => self.pass_on(rank, reply, watchdog)?,
                Message::Drain => {
                    tracing::info!("{} has been told to stop, so the group drains", self.name);
                    on_drain();
                }
                Message::Failed(fault) => {
                    watchdog.report(fault);
                    return Ok(());
                }
                message => {
                    let is_last = matches!(message, Message::Stop);
                    if inbox.send(message).is_err() || is_last {
                        return Ok(());
                    }
                }
            }
        }
    }

    fn pass_on(&self, rank: usize, reply: Result<Reply, RankError>, watchdog: &Watchdog) -> io::Result<()> {
        let failure = reply.as_ref().err().map(|error| format!("{}: {error}", remote_rank_name(rank, &self.name)));
        let mut awaited = lock(&self.awaited);
        let replies = awaited.get_mut(rank).and_then(VecDeque::pop_front);
        let replies = replies.ok_or_else(|| io::Error::other("it has answered no command"))?;
        let _ = replies.send((self.node_rank as usize * awaited.len() + rank, reply));
        drop(awaited);
        // The leader may be waiting for an earlier stage, which cannot send to this one any more. The delay lets the
        // death of a neighbour, which fails this rank too, be reported first.
        if let Some(message) = failure {
            std::thread::sleep(WATCH_INTERVAL / 2);
            watchdog.report(Fault { node_rank: Some(self.node_rank), message });
        }
        Ok(())
    }

    fn give_up(&self, error: &io::Error, watchdog: &Watchdog) {
        let what = match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                format!("is frozen or cut off: it has been silent for {} s", silence_limit(watchdog).as_secs_f64())
            }
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                "has gone: its connection closed".to_owned()
            }
            _ => format!("is lost: {error}"),
        };
        let fault = Fault { node_rank: Some(self.node_rank), message: format!("{} {what}", self.name) };
        watchdog.report(fault.clone());
        // If it wakes, it must not blame this end.
        if let (Ok(_writing), Ok(())) = (self.writing.try_lock(), self.stream.set_nonblocking(true)) {
            let _ = frame::write(&self.stream, &Message::Failed(fault));
        }
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// The leader's end: the ranks of a worker.
impl Executor for Peer {
    fn broadcast(&self, command: Arc<Command>, replies: Replies) -> Result<()> {
        lock(&self.awaited).iter_mut().for_each(|queue| queue.push_back(replies.clone()));
        self.send(&Message::Command(command))
    }
}

/// Half, so that the requests have failed well within the stall timeout.
fn silence_limit(watchdog: &Watchdog) -> Duration {
    watchdog.stall_timeout / 2
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_rank_s_error_fails_the_group_even_if_nobody_reads_its_reply() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let worker = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let watchdog = Arc::new(Watchdog::new(Duration::from_secs(600)));
        let peer = Peer::start(2, 1, listener.accept().unwrap().0, &watchdog, Arc::new(|| ())).unwrap();
        peer.broadcast(Arc::new(Command::ReadSamples), mpsc::channel().0).unwrap();
        let reply = Err(RankError { message: "it broke".to_owned(), is_out_of_memory: false });
        frame::write(&worker, &Message::Reply { rank: 0, reply }).unwrap();
        drop(worker);
        let fault: Fault =
            std::iter::repeat_with(|| watchdog.health().err()).flatten().next().unwrap().downcast().unwrap();
        assert_eq!((fault.node_rank, &*fault.message), (Some(2), "rank 0 on node rank 2 (127.0.0.1): it broke"));
    }
}
