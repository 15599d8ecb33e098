//! Bodies and connections.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use futures::{StreamExt, stream};
use shardwright_gateway::{Endpoint, Limits};
use shardwright_protocol::MAX_BODY_BYTES;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use crate::scene::{CHAT, Peer, Scene, answer, soon};

fn body_of(bytes: usize) -> String {
    let frame = r#"{"model":"llama","prompt":""}"#;
    frame.replace(r#""""#, &format!(r#""{}""#, "a".repeat(bytes - frame.len())))
}

#[tokio::test]
async fn a_body_may_be_as_large_as_a_pod_takes_it_with_a_length_or_without() {
    let pod = Peer::answering(200, "").await;
    let scene = Scene::with_pods(&[pod.address]).await;
    for (bytes, status) in [(MAX_BODY_BYTES, 200), (MAX_BODY_BYTES + 1, 413)] {
        let chunked = Body::from_stream(stream::iter([Ok::<_, Infallible>(body_of(bytes))]));
        for body in [body_of(bytes).into(), chunked] {
            answer(scene.send("POST", CHAT, &[], body)).await.assert(status, "");
        }
    }
    assert!(pod.requests.lock().unwrap().iter().all(|request| request.body().len() == MAX_BODY_BYTES));
}

#[tokio::test]
async fn bodies_share_their_memory_until_their_pods_begin_to_answer() {
    let ((silent, mut calls), (streaming, _streams)) = (Peer::silent().await, Peer::streaming().await);
    let scene = Scene::new(Limits { body_memory_bytes: 1_000_000, ..Limits::default() }).await;
    let send = |model, bytes| scene.send("POST", CHAT, &[], body_of(bytes).replace("llama", model).into());
    // A length that is only announced takes nothing.
    let _idle = scene.connect("POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 999999\r\n\r\n").await;

    scene.set_pods(&[streaming.address], true);
    let open = [soon(send("llama", 400_000)).await.unwrap(), soon(send("llama", 400_000)).await.unwrap()];
    assert!(open.iter().all(|response| response.status() == 200));

    scene.set_pods(&[silent.address], true);
    let _unanswered = (send("llama", 400_000), soon(calls.next()).await);
    answer(send("llama", 200_000)).await.assert(429, "to this model");

    scene.offer("ml/other", &["other"]);
    scene.gateway.table.set_endpoints("ml/other", vec![Endpoint { address: silent.address, is_ready: true }]);
    let _unanswered = (send("other", 340_000), soon(calls.next()).await);
    let refused = answer(send("third", 70_000)).await;
    refused.assert(429, "no memory for more requests;");
    assert_eq!(refused.headers["retry-after"], "1");
    answer(send("third", 60_000)).await.assert(404, "");
}

#[tokio::test]
async fn connections_without_a_whole_request_make_room_for_a_new_one_and_a_stream_does_not() {
    let (pod, mut streams) = Peer::streaming().await;
    let scene = Scene::new(Limits { connections: 4, ..Limits::default() }).await;
    scene.set_pods(&[pod.address], true);
    let mut chunks = soon(scene.chat("")).await.unwrap().into_body().into_data_stream();
    let idle =
        [scene.connect("").await, scene.connect("P").await, scene.connect("GET /health HTTP/1.1\r\n\r\nP").await];

    scene.get("/health").await.assert(200, "");
    for mut connection in idle {
        // Sooner than any timeout of the gateway's.
        timeout(Duration::from_secs(20), connection.read_to_end(&mut Vec::new())).await.unwrap().unwrap();
    }
    streams.next().await.unwrap().unbounded_send("still here").unwrap();
    assert_eq!(soon(chunks.next()).await.unwrap().unwrap(), "still here");
}
