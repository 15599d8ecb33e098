//! Requests for a model that has no ready pod.

use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use futures::StreamExt;
use serde_json::json;
use shardwright_gateway::Limits;

use crate::scene::{CHAT, KEY, Peer, Scene, answer, closed_port, soon, until};

async fn asleep(limits: Limits, operator: &Peer) -> Scene {
    let scene = Scene::new(limits).await;
    scene.gateway.table.set_operators(vec![operator.address]);
    scene
}

#[tokio::test]
async fn requests_are_held_until_a_pod_answers_its_probe_and_the_leader_hears_of_each() {
    let ((leader, mut calls), standby) = (Peer::silent().await, Peer::answering(404, "").await);
    let (scene, pod, (gone, _socket)) =
        (Scene::with_pods(&[]).await, Peer::answering(200, "awake").await, closed_port());
    scene.gateway.table.set_operators(vec![gone, standby.address, leader.address]);
    let requests = [(); 8].map(|()| scene.chat(""));
    let calls = soon(calls.by_ref().take(8).collect::<Vec<_>>()).await;
    assert_eq!(leader.requests.lock().unwrap()[0].uri().path(), "/wake/ml/llama");

    // Kubernetes never calls it ready here.
    *pod.is_ready.lock().unwrap() = false;
    scene.set_pods(&[pod.address], false);
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert_eq!(pod.count(), 0);
    *pod.is_ready.lock().unwrap() = true;
    for (request, call) in requests.into_iter().zip(calls) {
        answer(request).await.assert(200, "awake");
        soon(call).await.unwrap_err();
    }
}

#[tokio::test]
async fn the_operator_gets_only_the_key_and_its_refusals_reach_the_client() {
    let operator = Peer::new(|headers: &HeaderMap| {
        let is_right = headers.get("x-api-key").is_some_and(|key| key == "right") && !headers.contains_key("cookie");
        async move { if is_right { (StatusCode::CONFLICT, "WaitingForGpus: why") } else { (StatusCode::UNAUTHORIZED, "") } }
    });
    let scene = asleep(Limits::default(), &operator.await).await;
    let with = |key| scene.send("POST", CHAT, &[("x-api-key", key), ("cookie", "a")], r#"{"model":"llama"}"#.into());
    let (wrong, right) = (answer(with("wrong")).await, answer(with("right")).await);
    wrong.assert(401, "invalid_api_key");
    right.assert(503, "WaitingForGpus: why");
    assert!(wrong.headers.contains_key("www-authenticate") && right.headers.contains_key("retry-after"));
}

#[tokio::test]
async fn a_request_that_meets_a_pod_as_it_stops_waits_for_the_next() {
    let ((gone, _socket), draining) = (closed_port(), Peer::answering(503, "draining").await);
    *draining.is_ready.lock().unwrap() = false;
    for stopping in [gone, draining.address] {
        let ((operator, mut calls), next) = (Peer::silent().await, Peer::answering(200, "next").await);
        let scene = asleep(Limits::default(), &operator).await;
        scene.set_pods(&[stopping], true);
        let request = scene.chat("");
        soon(calls.next()).await;
        scene.set_pods(&[next.address], true);
        answer(request).await.assert(200, "next");
    }
}

#[tokio::test]
async fn a_wait_ends_with_its_time_or_with_its_model() {
    let operator = Peer::new(|_| async {
        tokio::time::sleep(Duration::from_millis(20)).await;
        StatusCode::NO_CONTENT
    });
    let operator = operator.await;
    let scene = asleep(Limits::default(), &operator).await;
    let request = scene.chat("");
    until(|| operator.count() > 2).await;
    scene.offer(KEY, &[]);
    answer(request).await.assert(404, "model_not_found");

    let scene = asleep(Limits { wait: Duration::from_millis(300), ..Limits::default() }, &operator).await;
    answer(scene.chat("")).await.assert(503, "None became ready within 300ms");
}

#[tokio::test]
async fn waiting_requests_are_bounded_for_each_model_and_for_all() {
    let (operator, mut calls) = Peer::silent().await;
    let scene = asleep(Limits { waiting: 8, ..Limits::default() }, &operator).await;
    let ask = |model: &str| scene.post(CHAT, json!({"model": model}));
    let mut waiting = Vec::new();
    for model in ["a", "b", "c", "d", "e"] {
        scene.offer(&format!("ml/{model}"), &[model]);
    }
    for model in ["a", "a", "b", "b", "c", "c", "d", "e"] {
        waiting.push((ask(model), soon(calls.next()).await.unwrap()));
    }
    for (model, words) in [("a", "for this model"), ("b", "for this model"), ("e", "for models")] {
        let refused = answer(ask(model)).await;
        refused.assert(429, words);
        assert_eq!(refused.headers["retry-after"], "1");
    }

    let (request, call) = waiting.swap_remove(0);
    request.abort();
    soon(call).await.unwrap_err();
    let _admitted = ask("a");
    soon(calls.next()).await;
}
