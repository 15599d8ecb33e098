//! What the gateway itself costs, in front of a stand-in for a pod that answers at once.

use std::convert::Infallible;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::routing::post;
use axum::serve::ListenerExt;
use futures::stream;
use serde_json::{Value, json};
use shardwright_cluster::{Client, TestEnv, agent, eventually, in_network};

use crate::{CHAT, REPO, on_gateway};

/// Where pods reach a server of ours.
const HOST: &str = "10.200.0.1";
const PORT: u16 = 8000;
const REQUESTS: usize = 3000;
const STREAMS: usize = 2000;
const STREAM_SECONDS: u64 = 20;
const TOKEN_INTERVAL: Duration = Duration::from_millis(200);

pub fn measure(testenv: &TestEnv) {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    in_network(|| std::thread::spawn(serve_stand_in));
    testenv.apply("stand-in", REPO, on_gateway(json!({"replicas": 0}))).becomes("Routed=True", "Routed");
    testenv.create(json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": "stand-in", "labels": {"kubernetes.io/service-name": "stand-in", "shardwright.dev/model": "stand-in"}},
        "endpoints": [{"addresses": [HOST]}], "ports": [{"name": "http", "port": PORT}],
    }));
    let pod = testenv.cluster.gateway_pods().remove(0);
    let gateway = Client::new(&pod["status"]["podIP"]);
    eventually("the gateway forwards", || (gateway.post(CHAT, &chat(1)).status == 200).then_some(()));

    println!("\n| body | direct | through the gateway | added: median, 99th percentile |\n| --- | --- | --- | --- |");
    for kib in [1, 32, 256] {
        let urls = [format!("http://{HOST}:{PORT}{CHAT}"), format!("{}{CHAT}", gateway.url)];
        let [direct, proxied] = in_network(move || latencies(&urls, &chat(kib).to_string()));
        let added = |at| format!("{:.2} ms", percentile(&proxied, at) - percentile(&direct, at));
        let [direct, proxied] = [&direct, &proxied].map(|each| percentile(each, 50));
        println!("| {kib} KiB | {direct:.2} ms | {proxied:.2} ms | {}, {} |", added(50), added(99));
    }

    let (status, address) = (status_file(&pod), gateway.url.trim_start_matches("http://").to_owned());
    let before = mebibytes(&status, "VmRSS:");
    let chunks = in_network(move || hold_streams(&address));
    println!(
        "\n{STREAMS} open streams, with {chunks} chunks in {STREAM_SECONDS} s: {:.1} MiB at the peak, from {before:.1} MiB.",
        mebibytes(&status, "VmHWM:")
    );
}

/// A conversation with a message for each KiB.
fn chat(kib: usize) -> Value {
    let message = json!({"role": "user", "content": "A line of \"text\" to hash.\n".repeat(34)});
    json!({"model": "stand-in", "messages": vec![message; kib]})
}

#[tokio::main(flavor = "current_thread")]
async fn serve_stand_in() {
    let token = || async {
        tokio::time::sleep(TOKEN_INTERVAL).await;
        Some((Ok::<_, Infallible>(format!("data: {:200}\n\n", "{}")), ()))
    };
    let routes = Router::new()
        .route(CHAT, post(async |_: Bytes| "{}"))
        .route("/v1/responses", post(async move |_: Bytes| Body::from_stream(stream::unfold((), move |()| token()))));
    let listener = tokio::net::TcpListener::bind((HOST, PORT)).await.unwrap();
    axum::serve(listener.tap_io(|stream| stream.set_nodelay(true).unwrap()), routes).await.unwrap();
}

/// Sorted milliseconds for each URL. They take turns, each over one connection.
fn latencies(urls: &[String; 2], body: &str) -> [Vec<f64>; 2] {
    let (agent, mut times) = (agent(), [Vec::new(), Vec::new()]);
    for turn in 0..2 * REQUESTS {
        let start = Instant::now();
        assert_eq!(agent.post(&urls[turn % 2]).send(body).unwrap().body_mut().read_to_string().unwrap(), "{}");
        times[turn % 2].push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.iter_mut().for_each(|each| each.sort_by(f64::total_cmp));
    times
}

fn percentile(sorted: &[f64], percent: usize) -> f64 {
    sorted[sorted.len() * percent / 100]
}

/// Returns how many chunks came. Every stream must go on to the end.
fn hold_streams(address: &str) -> usize {
    let body = chat(8).to_string();
    let request = format!("POST /v1/responses HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let mut buffer = vec![0; 1 << 16];
    let mut read = |stream: &mut TcpStream| {
        let length = stream.read(&mut buffer).unwrap();
        assert!(length > 0, "a stream has ended");
        String::from_utf8_lossy(&buffer[..length]).into_owned()
    };
    let mut streams = Vec::from_iter((0..STREAMS).map(|_| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }));
    streams.iter_mut().for_each(|stream| assert!(read(stream).starts_with("HTTP/1.1 200")));
    let (start, mut chunks) = (Instant::now(), 0);
    while start.elapsed().as_secs() < STREAM_SECONDS {
        chunks += streams.iter_mut().map(|stream| read(stream).matches("data: ").count()).sum::<usize>();
    }
    chunks
}

/// /proc/PID/status of a pod's process.
fn status_file(pod: &Value) -> String {
    let variable = format!("HOSTNAME={}\0", pod["metadata"]["name"].as_str().unwrap());
    let mut processes = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path());
    let has = |file, text: &str| fs::read_to_string(file).is_ok_and(|whole| whole.contains(text));
    let found = processes.find(|path| has(path.join("environ"), &variable) && has(path.join("cmdline"), "gateway"));
    format!("{}/status", found.unwrap().display())
}

fn mebibytes(status_file: &str, field: &str) -> f64 {
    let status = fs::read_to_string(status_file).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()).unwrap();
    kib.parse::<f64>().unwrap() / 1024.0
}
