//! A server on GPUs under more load than it can take.

use serde_json::json;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::server::{eventually, serve};

use crate::{TEXT, TOLERANCE};

#[test]
fn two_gpus_turn_a_burst_away_and_then_both_go_on_working() {
    let folder = TinyModel::default().with("max_position_embeddings", 20_480).in_folder();
    let flags = "--device cuda --shards 2 --max-batch-tokens 16 --max-batch-sequences 2 --max-queued-requests 2";
    let server = serve(folder.path(), flags).on("2xA10G").ready();
    let launches = || Vec::from_iter(server.gpu_report().iter().map(|gpu| gpu["launches"].as_u64().unwrap()));
    let burst: Vec<_> = std::thread::scope(|scope| {
        let send =
            || server.send(TEXT, json!({"prompt": "go", "max_tokens": 20_000, "ignore_eos": true, "stream": true}));
        let clients: Vec<_> = (0..16).map(|_| scope.spawn(send)).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    assert_eq!([200, 429].map(|status| burst.iter().filter(|reply| reply.status() == status).count()), [4, 12]);
    let before = launches();
    eventually("work on both", || launches().iter().zip(&before).all(|(now, then)| *now > then + 200).then_some(()));

    drop(burst);
    eventually("an empty server", || (server.log().matches("\"cancelled\"").count() == 4).then_some(()));
    Agreement::alone(&server, &cases("tiny")[..4]).assert_within(TOLERANCE, 10);
}
