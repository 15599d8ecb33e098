//! Routing, streaming, cancellation and retries.

use axum::body::{Body, to_bytes};
use futures::StreamExt;
use serde_json::{Value, json};
use shardwright_gateway::{Endpoint, MODEL_ROUTES};

use crate::scene::{CHAT, KEY, Peer, Scene, answer, closed_port, dying, soon, until};

#[tokio::test]
async fn each_route_reaches_the_pods_of_its_model_with_its_body_and_its_key() {
    let (llama, other) = (Peer::answering(200, "llama").await, Peer::answering(200, "other").await);
    let scene = Scene::with_pods(&[llama.address]).await;
    scene.gateway.table.set_endpoints("b/other", vec![Endpoint { address: other.address, is_ready: true }]);
    answer(scene.post(CHAT, json!({"model": "org/other"}))).await.assert(404, "model_not_found");
    scene.offer("b/other", &["org/other"]);

    let body = "\u{feff}{\r\n \"prompt\": \"é\", \"model\": \"llama\" }";
    let headers = [("authorization", "Bearer k"), ("connection", "x-hop"), ("x-hop", "1"), ("x-request-id", "7")];
    for (path, _) in MODEL_ROUTES {
        answer(scene.post(path, json!({"model": "org/other"}))).await.assert(200, "other");
        answer(scene.send("POST", path, &headers, body.into())).await.assert(200, "llama");
        let request = llama.requests.lock().unwrap().pop().unwrap();
        assert_eq!((request.uri().path(), &request.body()[..]), (path, body.as_bytes()));
        let passed = headers.map(|(name, _)| request.headers().contains_key(name));
        assert_eq!(passed, [true, false, false, true]);
        assert_eq!(request.headers()["host"], llama.address.to_string());
    }
    scene.get("/info?model=org%2Fother").await.assert(200, "other");
    scene.get("/metrics?model=llama").await.assert(404, "there is no GET /metrics");
    scene.get(CHAT).await.assert(405, "there is no GET");
}

#[tokio::test]
async fn a_model_that_only_the_url_names_is_put_into_the_body() {
    let pod = Peer::answering(200, "").await;
    let scene = Scene::with_pods(&[pod.address]).await;
    for (sent, expected) in [
        (r#"{"inputs": "}"} "#, json!({"inputs": "}", "model": "llama"})),
        ("{ }", json!({"model": "llama"})),
        (r#"{"model": null}"#, json!({"model": "llama"})),
        (r#"{"model": "tgi"}"#, json!({"model": "llama"})),
    ] {
        answer(scene.send("POST", "/generate?model=llama", &[], sent.into())).await.assert(200, "");
        let request = pod.requests.lock().unwrap().pop().unwrap();
        assert_eq!(serde_json::from_slice::<Value>(request.body()).unwrap(), expected);
    }
}

#[tokio::test]
async fn models_are_listed_with_or_without_pods_and_a_name_can_pass_to_another_model() {
    let pod = Peer::answering(200, "heir").await;
    let scene = Scene::with_pods(&[]).await;
    scene.gateway.table.set_endpoints("b/heir", vec![Endpoint { address: pod.address, is_ready: true }]);
    scene.offer("b/heir", &["a/b", "llama"]);
    scene.offer(KEY, &[]);
    let listed = scene.get("/v1/models").await.json();
    assert_eq!(Vec::from_iter(listed["data"].as_array().unwrap().iter().map(|model| &model["id"])), ["a/b", "llama"]);
    assert_eq!(scene.get("/v1/models/a/b").await.json(), listed["data"][0]);
    scene.get("/v1/models/c").await.assert(404, "`c`");
    answer(scene.chat("")).await.assert(200, "heir");
}

#[tokio::test]
async fn an_error_has_the_format_of_its_api() {
    let scene = Scene::with_pods(&[]).await;
    let error = async |path| answer(scene.post(path, json!({"model": "none"}))).await.json();
    assert_eq!(error(CHAT).await["error"]["code"], "model_not_found");
    assert_eq!(error("/v1/messages").await["error"]["type"], "not_found_error");
    assert_eq!(error("/generate").await["error_type"], "validation");
}

#[tokio::test]
async fn each_chunk_arrives_before_the_next_is_made_and_a_client_that_leaves_stops_its_pod() {
    let (pod, mut streams) = Peer::streaming().await;
    let scene = Scene::with_pods(&[pod.address]).await;
    let mut chunks = soon(scene.chat("")).await.unwrap().into_body().into_data_stream();
    let stream = streams.next().await.unwrap();
    for chunk in ["data: 1\n\n", "data: 2\n\n"] {
        stream.unbounded_send(chunk).unwrap();
        assert_eq!(soon(chunks.next()).await.unwrap().unwrap(), chunk);
    }
    drop(chunks);
    until(|| stream.is_closed()).await;
}

#[tokio::test]
async fn a_client_that_leaves_before_any_answer_stops_its_pod_too() {
    let (pod, mut calls) = Peer::silent().await;
    let scene = Scene::with_pods(&[pod.address]).await;
    let request = scene.chat("");
    let cancelled = soon(calls.next()).await.unwrap();
    request.abort();
    soon(cancelled).await.unwrap_err();
}

#[tokio::test]
async fn another_pod_is_tried_while_nothing_has_been_sent() {
    let ((closed, _socket), (dead, _), good) = (closed_port(), dying("").await, Peer::answering(200, "good").await);
    let declining = [Peer::answering(404, "").await, Peer::answering(429, "").await, Peer::answering(503, "").await];
    for bad in [closed, dead].into_iter().chain(declining.iter().map(|pod| pod.address)) {
        let scene = Scene::with_pods(&[bad, good.address]).await;
        for system in 0..30 {
            answer(scene.chat(&system.to_string())).await.assert(200, "good");
        }
    }
    assert!(declining.iter().all(|pod| pod.count() > 0));
}

#[tokio::test]
async fn what_every_pod_declines_and_what_is_the_requests_own_fault_is_passed_on() {
    for (status, deliveries) in [(429, 3), (400, 1), (401, 1), (500, 1)] {
        let pods = futures::future::join_all([(); 5].map(|()| Peer::answering(status, "why"))).await;
        let scene = Scene::with_pods(&Vec::from_iter(pods.iter().map(|pod| pod.address))).await;
        answer(scene.chat("")).await.assert(status, "why");
        assert_eq!(pods.iter().map(Peer::count).sum::<usize>(), deliveries, "{status}");
    }
}

#[tokio::test]
async fn a_request_that_kills_pods_gets_only_three() {
    let pods = futures::future::join_all([""; 5].map(dying)).await;
    let scene = Scene::with_pods(&Vec::from_iter(pods.iter().map(|(address, _)| *address))).await;
    answer(scene.chat("")).await.assert(502, "in 3 tries");
    assert_eq!(pods.iter().map(|(_, count)| *count.lock().unwrap()).sum::<usize>(), 3);
}

#[tokio::test]
async fn a_stream_that_breaks_off_is_not_sent_again_and_does_not_look_complete() {
    let begun = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n";
    let pods = [dying(begun).await, dying(begun).await];
    let scene = Scene::with_pods(&[pods[0].0, pods[1].0]).await;
    let mut chunks = soon(scene.chat("")).await.unwrap().into_body().into_data_stream();
    assert_eq!(soon(chunks.next()).await.unwrap().unwrap(), "hi");
    soon(chunks.next()).await.unwrap().unwrap_err();
    assert_eq!(pods.iter().map(|(_, count)| *count.lock().unwrap()).sum::<usize>(), 1);
}

#[tokio::test]
async fn a_prefix_stays_on_its_pod_until_open_streams_overload_that() {
    let [(one, _streams), (other, _more)] = [Peer::streaming().await, Peer::streaming().await];
    let scene = Scene::with_pods(&[one.address, other.address]).await;
    let counts = || [one.count().min(other.count()), one.count().max(other.count())];
    let mut open = Vec::new();
    for expected in [[0, 1], [0, 2], [0, 3], [0, 4], [1, 4]] {
        open.push(soon(scene.chat("the same")).await.unwrap());
        assert_eq!(counts(), expected);
    }
}

#[tokio::test]
async fn a_stopping_gateway_finishes_its_streams_and_tells_clients_to_reconnect() {
    let (pod, mut streams) = Peer::streaming().await;
    let mut scene = Scene::with_pods(&[pod.address]).await;
    let (response, stream) = (soon(scene.chat("")).await.unwrap(), streams.next().await.unwrap());
    scene.stop.take();
    while answer(scene.send("GET", "/health", &[], Body::empty())).await.headers.get("connection").is_none() {}
    soon(async {
        while tokio::net::TcpStream::connect(scene.address).await.is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    })
    .await;

    assert!(!scene.server.is_finished());
    stream.unbounded_send("the end").unwrap();
    drop(stream);
    assert_eq!(to_bytes(response.into_body(), 99).await.unwrap(), "the end");
    soon(scene.server).await.unwrap();
}
