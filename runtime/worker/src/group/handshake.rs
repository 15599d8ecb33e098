//! Both ends of a connection prove that they hold the group's key, before either reads anything else.
//!
//! Each sends a random nonce, and then an HMAC of its role and both nonces. The one that connected goes first, so a
//! stranger gets no proof to guess the key from.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

/// Starts both greetings. It must be the same in all versions, so that those can refuse each other by name.
const MAGIC: &[u8; 12] = b"shardwright\n";
const NONCE_BYTES: usize = 32;
const PROOF_BYTES: usize = 32;
/// For all of a handshake, however slowly its bytes come. It is short, since a stranger holds a thread for that long.
pub const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
/// A member may have to wait behind strangers.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// The secret that the members of a group share.
#[derive(Clone)]
pub struct GroupKey(hmac::Key);

impl GroupKey {
    pub const VARIABLE: &str = "SHARDWRIGHT_GROUP_KEY";

    /// None if it is empty. The newline that ends a file is not part of it.
    pub fn new(secret: &[u8]) -> Option<Self> {
        Some(secret.trim_ascii()).filter(|key| !key.is_empty()).map(|key| Self(hmac::Key::new(hmac::HMAC_SHA256, key)))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("it has another {}", GroupKey::VARIABLE)]
    WrongKey,
    #[error("it does not speak Shardwright's group protocol")]
    Stranger,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn as_client(stream: &TcpStream, key: &GroupKey) -> Result<(), HandshakeError> {
    let mut handshake = Handshake::start(stream, CLIENT_TIMEOUT)?;
    let (ours, theirs) = handshake.exchange_nonces()?;
    handshake.write(hmac::sign(&key.0, &transcript("client", ours, theirs)).as_ref())?;
    let proof = handshake.read::<PROOF_BYTES>()?;
    hmac::verify(&key.0, &transcript("server", ours, theirs), &proof).map_err(|_| HandshakeError::WrongKey)
}

pub fn as_server(stream: &TcpStream, key: &GroupKey) -> Result<(), HandshakeError> {
    let mut handshake = Handshake::start(stream, SERVER_TIMEOUT)?;
    let (ours, theirs) = handshake.exchange_nonces()?;
    let proof = handshake.read::<PROOF_BYTES>()?;
    if hmac::verify(&key.0, &transcript("client", theirs, ours), &proof).is_err() {
        // A proof that fails tells a member with the wrong key why it is refused.
        handshake.write(&[0; PROOF_BYTES])?;
        return Err(HandshakeError::WrongKey);
    }
    Ok(handshake.write(hmac::sign(&key.0, &transcript("server", theirs, ours)).as_ref())?)
}

type Nonce = [u8; NONCE_BYTES];

fn transcript(role: &str, client: Nonce, server: Nonce) -> Vec<u8> {
    [MAGIC, role.as_bytes(), &client, &server].concat()
}

struct Handshake<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> Handshake<'a> {
    fn start(stream: &'a TcpStream, timeout: Duration) -> io::Result<Self> {
        stream.set_nodelay(true).map(|()| Self { stream, deadline: Instant::now() + timeout })
    }

    /// Returns ours, and theirs.
    fn exchange_nonces(&mut self) -> Result<(Nonce, Nonce), HandshakeError> {
        let mut ours = [0; NONCE_BYTES];
        SystemRandom::new().fill(&mut ours).map_err(|_| io::Error::other("the system has no random numbers"))?;
        self.write(&[&MAGIC[..], &ours].concat())?;
        if self.read()? != *MAGIC {
            return Err(HandshakeError::Stranger);
        }
        Ok((ours, self.read()?))
    }

    /// So few bytes always fit the socket's buffer.
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes)
    }

    fn read<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        for byte in bytes.chunks_mut(1) {
            let left = self.deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
            self.stream.set_read_timeout(Some(left))?;
            self.stream.read_exact(byte)?;
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    fn key(secret: &str) -> GroupKey {
        GroupKey::new(secret.as_bytes()).unwrap()
    }

    /// What the server makes of this client.
    fn served<T: Send>(client: impl FnOnce(&TcpStream) -> T + Send) -> (Result<(), HandshakeError>, T) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        std::thread::scope(|scope| {
            let client = scope.spawn(|| client(&stream));
            (as_server(&listener.accept().unwrap().0, &key("secret")), client.join().unwrap())
        })
    }

    #[test]
    fn only_the_same_key_passes_and_both_ends_know_it() {
        assert!(matches!(served(|stream| as_client(stream, &key("secret\r\n"))), (Ok(()), Ok(()))));
        let outcomes = served(|stream| as_client(stream, &key("other")));
        assert!(matches!(outcomes, (Err(HandshakeError::WrongKey), Err(HandshakeError::WrongKey))));
        assert!(GroupKey::new(b" \n").is_none());
    }

    #[test]
    fn a_proof_for_another_connection_does_not_pass() {
        let earlier = hmac::sign(&key("secret").0, &transcript("client", [1; NONCE_BYTES], [2; NONCE_BYTES]));
        let replay = [&MAGIC[..], &[1; NONCE_BYTES], earlier.as_ref()].concat();
        assert!(matches!(served(|mut stream| stream.write_all(&replay)).0, Err(HandshakeError::WrongKey)));
        assert!(matches!(
            served(|mut stream| stream.write_all(b"GET / HTTP/1.1\r\n")).0,
            Err(HandshakeError::Stranger)
        ));
    }
}
