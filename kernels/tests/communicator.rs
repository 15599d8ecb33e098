//! CPU ranks that share no memory: they sum and gather through a communicator that is written here, over sockets.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::{Bytes, Communicator, Device, Dtype, Element, Error, Op, Region, Result, Sum, Tensor};

const WORLD_SIZE: usize = 3;
const EXCHANGE: Region = Region { offset: 4096, bytes: 4096 };

struct SocketCommunicator {
    rank: usize,
    /// A socket to each other rank.
    sockets: Vec<Option<UnixStream>>,
}

impl SocketCommunicator {
    fn group() -> Vec<Self> {
        let unconnected = |rank| Self { rank, sockets: (0..WORLD_SIZE).map(|_| None).collect() };
        let mut group: Vec<_> = (0..WORLD_SIZE).map(unconnected).collect();
        for (low, high) in (0..WORLD_SIZE).flat_map(|high| (0..high).map(move |low| (low, high))) {
            let (near, far) = UnixStream::pair().unwrap();
            (group[low].sockets[high], group[high].sockets[low]) = (Some(near), Some(far));
        }
        group
    }

    /// Every rank's bytes, in rank order. They fit a socket's buffer, so all ranks can write before any reads.
    fn exchange(&self, own: &[u8]) -> Result<Vec<u8>> {
        for mut socket in self.sockets.iter().flatten() {
            socket.write_all(own).map_err(|_| Error::PeerStopped)?;
        }
        let mut all = own.repeat(WORLD_SIZE);
        for (socket, part) in self.sockets.iter().zip(all.chunks_mut(own.len())) {
            if let Some(mut socket) = socket.as_ref() {
                socket.read_exact(part).map_err(|_| Error::PeerStopped)?;
            }
        }
        Ok(all)
    }

    fn gather(&self, device: &mut dyn Device, own: Tensor, all: Tensor) -> Result<()> {
        let mut bytes = vec![0; own.bytes()];
        device.read(own.offset, &mut bytes)?;
        device.write(all.offset, &self.exchange(&bytes)?)
    }
}

impl Communicator for SocketCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        WORLD_SIZE
    }

    fn barrier(&self) -> Result<()> {
        self.exchange(&[0]).map(drop)
    }

    fn all_reduce(&self, device: &mut dyn Device, values: Tensor, exchange: Region) -> Result<()> {
        let parts = Tensor::new(exchange, WORLD_SIZE, values.count(), values.element)?;
        self.gather(device, values, parts)?;
        device.run(Op::Sum(Sum { parts, output: values.slice(0..values.count())? }))
    }

    fn all_gather(&self, device: &mut dyn Device, rows: Tensor) -> Result<()> {
        self.gather(device, rows.part(self.rank..self.rank + 1), rows)
    }
}

fn open(communicator: SocketCommunicator) -> Box<dyn Device> {
    let mut cpu = Cpu::new(Dtype::Bf16, 2, Box::new(communicator)).unwrap();
    cpu.allocate(Bytes(EXCHANGE.end())).unwrap();
    Box::new(cpu)
}

fn floats(rows: usize, columns: usize) -> Tensor {
    Tensor::new(Region { offset: 0, bytes: EXCHANGE.offset }, rows, columns, Element::F32).unwrap()
}

#[test]
fn ranks_sum_and_gather_over_sockets() {
    std::thread::scope(|scope| {
        for communicator in SocketCommunicator::group() {
            scope.spawn(move || {
                let (rank, mut device) = (communicator.rank, open(communicator));
                let own = [1.0, 2.0, 3.0, 4.0].map(|value| value * 10f32.powi(rank as i32));

                device.write(0, &Element::F32.encode(&own)).unwrap();
                let sum = device.all_reduce(floats(2, 2), EXCHANGE).unwrap();
                assert_eq!(sum, device.all_reduce_output(floats(2, 2), EXCHANGE));
                assert_eq!(device.read_floats(sum).unwrap(), [111.0, 222.0, 333.0, 444.0]);

                let rows = floats(WORLD_SIZE, 2);
                device.write(rows.part(rank..rank + 1).offset, &Element::F32.encode(&own[..2])).unwrap();
                device.all_gather(rows).unwrap();
                assert_eq!(device.read_floats(rows).unwrap(), [1.0, 2.0, 10.0, 20.0, 100.0, 200.0]);
            });
        }
    });
}

#[test]
fn the_error_of_a_communicator_reaches_the_caller() {
    let only_rank_left = SocketCommunicator::group().remove(0);
    assert!(matches!(open(only_rank_left).all_reduce(floats(2, 2), EXCHANGE), Err(Error::PeerStopped)));
}
