//! Ranks that get their commands as bytes over sockets, as those of another process would.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use shardwright_kernels::cuda::SmallProducts;
use shardwright_kernels::{LogitEdit, SampleRequest, SharedMemoryCommunicator};
use shardwright_loader::WeightSource;
use shardwright_planner::{Hardware, ModelConfig, Plan, Request, plan};
use shardwright_worker::{
    Batch, Command, DeviceConfig, Executor, Progress, Replica, Replies, RunningBatch, ThreadExecutor, Worker,
};

const RANKS: usize = 2;

struct SocketExecutor {
    /// For each rank: its socket, and the queue of those who await its replies.
    ranks: Vec<(UnixStream, mpsc::Sender<Replies>)>,
    progress: Progress,
}

impl SocketExecutor {
    fn new() -> Self {
        let connect = |(rank, communicator)| {
            let ((near, far), (queue, waiting)) = (UnixStream::pair().unwrap(), mpsc::channel::<Replies>());
            std::thread::spawn(move || {
                let mut worker = Worker::new(Box::new(communicator), Arc::default());
                while let Ok(command) = ciborium::from_reader::<Command, _>(&far) {
                    ciborium::into_writer(&worker.execute(&command), &far).unwrap();
                }
            });
            let reader = near.try_clone().unwrap();
            std::thread::spawn(move || {
                waiting
                    .into_iter()
                    .for_each(|replies| drop(replies.send((rank, ciborium::from_reader(&reader).unwrap()))));
            });
            (near, queue)
        };
        let ranks = SharedMemoryCommunicator::group(RANKS).into_iter().enumerate().map(connect).collect();
        Self { ranks, progress: Progress::default() }
    }
}

impl Executor for SocketExecutor {
    fn broadcast(&self, command: Command, replies: Replies) -> anyhow::Result<()> {
        for (socket, queue) in &self.ranks {
            queue.send(replies.clone())?;
            ciborium::into_writer(&command, socket)?;
        }
        Ok(())
    }

    fn progress(&self) -> &Progress {
        &self.progress
    }
}

/// It has two kinds of layer, and two KV cache groups.
fn gemma() -> Arc<Plan> {
    let config = r#"{"model_type": "gemma3_text", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4,
        "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 100, "sliding_window": 8,
        "sliding_window_pattern": 2, "max_position_embeddings": 256}"#;
    let request = Request { shards: Some(RANKS as u32), ..Request::default() };
    Arc::new(plan(&ModelConfig::parse(config).unwrap(), &request, &Hardware::Cpu).unwrap())
}

fn start(executor: impl Executor + 'static, plan: &Plan) -> Replica {
    let devices = vec![DeviceConfig::Cpu { threads: 1 }; RANKS];
    Replica::start(Box::new(executor), plan, devices, Duration::from_secs(60)).unwrap()
}

/// All that the ranks answer, from their self-tests to a batch with edited logits.
fn answers(executor: impl Executor + 'static) -> (Vec<u64>, String) {
    let plan = gemma();
    let replica = start(executor, &plan);
    let commands = [
        Command::CheckKernels(SmallProducts::Own),
        Command::AllocateArena(Arc::new(plan.rehearsal())),
        Command::CheckAllReduce { tokens: 70 },
        Command::CheckAllGather,
        Command::AllocateArena(plan.clone()),
        Command::LoadWeights(WeightSource::Random),
    ];
    commands.into_iter().for_each(|command| replica.run(command).unwrap());

    let (mut batch, request) = (Batch::default(), SampleRequest::new(7, 1.0, f32::NEG_INFINITY));
    batch.push(&Vec::from_iter(0..20), 0, [(0, &[0, 1][..]), (0, &[2, 3])].into_iter(), [request].into_iter());
    let (logits, first) = RunningBatch::launch(&replica, batch).unwrap().finish().unwrap();
    let hidden = replica.call(Command::HashResidual { tokens: 20 }).unwrap();
    let edit = LogitEdit { row: 0, token: 97, penalty: 1.0, bias: 100.0 };
    logits.edit(vec![edit], vec![(0, vec![1, 0, 0, 0b10])]).unwrap();
    let (best, second) = (logits.top([2].into_iter()).unwrap(), logits.sample(&[request]).unwrap());
    assert!(first[0].is_finite() && first[0].min < first[0].max);
    assert_eq!([best[0][0].token, best[0][1].token, second[0].token], [97, 0, 97]);
    (hidden, format!("{first:?} {best:?} {second:?}"))
}

#[test]
fn ranks_behind_sockets_answer_as_threads_do() {
    assert_eq!(answers(SocketExecutor::new()), answers(ThreadExecutor::new(RANKS).unwrap()));
}

#[test]
fn a_failure_comes_back_with_its_rank_and_its_cause() {
    let replica = start(SocketExecutor::new(), &gemma());
    let error =
        replica.run(Command::LoadWeights(WeightSource::Files(vec!["/no/such.safetensors".into()]))).unwrap_err();
    let message = format!("{error:#}");
    assert!(message.starts_with("rank ") && message.contains("/no/such.safetensors"), "{message}");
}
