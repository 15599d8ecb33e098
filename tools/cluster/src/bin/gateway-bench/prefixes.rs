//! The prefix cache's hit rate on conversations of several turns, by how their requests are spread over three pods.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use serde_json::{Value, json};
use shardwright_cluster::{Client, TestEnv, eventually};

use crate::{CHAT, REPO, on_gateway};

const CLIENTS: usize = 12;
const CONVERSATIONS_PER_CLIENT: usize = 2;
const TURNS: usize = 6;
const WORDS: &str = "river market engine garden letter window summer doctor bridge silver paper village music winter";

pub fn measure(testenv: &TestEnv) {
    let fields = json!({"replicas": 3, "maxContextTokens": 1024, "minConcurrentSequences": 2 * CLIENTS});
    let model = testenv.apply("smollm", REPO, on_gateway(fields));
    model.becomes("Progressing=False", "Complete");
    let clients = |pods: Vec<Value>| Vec::from_iter(pods.iter().map(|pod| Client::new(&pod["status"]["podIP"])));
    let (pods, gateways) = (clients(model.pods()), clients(testenv.cluster.gateway_pods()));
    eventually("the gateways know the model", || gateways.iter().all(|each| !each.models().is_empty()).then_some(()));

    println!("\n| requests go | prompt tokens from the cache | of one replica's | time |\n| --- | --- | --- | --- |");
    let mut of_one = None;
    for (name, targets) in [
        ("to one replica", &pods[..1]),
        ("through one gateway, to three", &gateways[..1]),
        ("through two gateways in turn, to three", &gateways[..]),
        ("round robin, to three", &pods[..]),
    ] {
        let start = Instant::now();
        let rate = hit_rate(name, targets);
        let share = 100.0 * rate / *of_one.get_or_insert(rate);
        println!("| {name} | {:.1}% | {share:.0}% | {:.0} s |", 100.0 * rate, start.elapsed().as_secs_f64());
    }
}

/// Requests go to the `targets` in turn. The `salt` keeps each run from the cache of earlier ones.
fn hit_rate(salt: &str, targets: &[Client]) -> f64 {
    let [sent, cached, total] = [0; 3].map(AtomicUsize::new);
    let converse = |seed: usize| {
        let mut messages = vec![json!({"role": "system", "content": text(0, 60)})];
        for turn in 0..TURNS {
            messages.push(json!({"role": "user", "content": text(1 + seed * TURNS + turn, 60)}));
            let request = json!({"model": "smollm", "messages": messages, "max_tokens": 12, "temperature": 0, "cache_salt": salt});
            let answer = targets[sent.fetch_add(1, Relaxed) % targets.len()].post(CHAT, &request).json();
            let (usage, count) = (&answer["usage"], |tokens: &Value| tokens.as_u64().unwrap() as usize);
            cached.fetch_add(count(&usage["prompt_tokens_details"]["cached_tokens"]), Relaxed);
            total.fetch_add(count(&usage["prompt_tokens"]), Relaxed);
            messages.push(json!({"role": "assistant", "content": answer["choices"][0]["message"]["content"]}));
        }
    };
    thread::scope(|scope| {
        for client in 0..CLIENTS {
            scope.spawn(move || (0..CONVERSATIONS_PER_CLIENT).for_each(|round| converse(round * CLIENTS + client)));
        }
    });
    cached.into_inner() as f64 / total.into_inner() as f64
}

fn text(seed: usize, words: usize) -> String {
    let (mut random, all) = (fastrand::Rng::with_seed(seed as u64), Vec::from_iter(WORDS.split(' ')));
    Vec::from_iter((0..words).map(|_| all[random.usize(..all.len())])).join(" ")
}
