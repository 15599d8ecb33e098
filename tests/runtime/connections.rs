//! Connections that send too little or too much, and a log that nobody reads.

use std::io::{Read, Write, read_to_string};
use std::net::TcpStream;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{eventually, serve};

use crate::lifecycle::{endless, request, start};
use crate::{TEXT, assert_mentions};

const PROBE: &str = "HEAD /livez HTTP/1.1\r\nhost: test\r\n\r\n";
const HALF_A_HEADER: &str = "POST /v1/completions HTTP/1.1\r\nhost: te";

fn probe(socket: &mut TcpStream) {
    socket.write_all(PROBE.as_bytes()).unwrap();
    let mut response = Vec::new();
    while !response.ends_with(b"\r\n\r\n") {
        response.push(0);
        socket.read_exact(response.last_chunk_mut::<1>().unwrap()).unwrap();
    }
    assert!(response.starts_with(b"HTTP/1.1 200"));
}

#[test]
fn a_body_that_no_handler_reads_leaves_the_connection_usable_or_the_reply_says_that_it_closes() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "--client-timeout 3").with_key("s3cret").ready();
    let cases =
        [("/v1/moderations", "s3cret", 404), ("/info", "s3cret", 405), (TEXT, "wrong", 401), ("/ping", "", 200)];
    let begin = |(path, key, _)| {
        server.connect(&format!("POST {path} HTTP/1.1\r\nhost: test\r\nx-api-key: {key}\r\ncontent-length: 2\r\n\r\n"))
    };
    let unfinished = cases.map(begin);
    for case in cases {
        let mut socket = begin(case);
        // The body comes after the handler has answered.
        sleep(Duration::from_millis(50));
        socket.write_all(b"{}GET /livez HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n").unwrap();
        let replies = read_to_string(socket).unwrap();
        assert!(replies.starts_with(&format!("HTTP/1.1 {}", case.2)), "{replies}");
        assert_mentions(&replies, &[r#""phase":"ready""#]);
    }
    for (socket, (.., status)) in unfinished.into_iter().zip(cases) {
        assert_mentions(&read_to_string(socket).unwrap(), &[&format!("HTTP/1.1 {status}"), "connection: close"]);
    }
}

#[test]
fn silence_and_half_a_header_time_out_and_keep_alive_and_long_replies_do_not() {
    let (server, _folder) = start("--client-timeout 2");
    let mut stream = endless(&server);
    let [mut kept_alive, mut reused] = ["", ""].map(|text| server.connect(text));
    probe(&mut kept_alive);
    probe(&mut reused);
    reused.write_all(HALF_A_HEADER.as_bytes()).unwrap();
    let (silent, half) = (server.connect(""), server.connect(HALF_A_HEADER));

    // A byte now and then does not start the time again.
    let mut trickling = server.connect(HALF_A_HEADER);
    eventually("the trickle to be cut off", || {
        stream.nth(50).unwrap();
        trickling.write_all(b"s").err()
    });
    for socket in [silent, half, reused] {
        assert_eq!(read_to_string(socket).unwrap(), "");
    }
    probe(&mut kept_alive);
    stream.nth(50).unwrap();
}

#[test]
fn on_a_kernel_without_ipv6_the_address_for_both_families_is_that_of_ipv4() {
    const WITHOUT_IPV6: &str =
        "#include <errno.h>\n#include <sys/socket.h>\n#include <sys/syscall.h>\n#include <unistd.h>
        int socket(int family, int type, int protocol) {
            return family == AF_INET6 ? (errno = EAFNOSUPPORT, -1) : syscall(SYS_socket, family, type, protocol);
        }";
    let folder = TinyModel::default().in_folder();
    std::fs::write(folder.path().join("shim.c"), WITHOUT_IPV6).unwrap();
    let compiled =
        Command::new("cc").args(["-shared", "-fPIC", "-o", "shim.so", "shim.c"]).current_dir(&folder).status();
    assert!(compiled.unwrap().success());
    let server = serve(folder.path(), "--host ::").env("LD_PRELOAD", folder.path().join("shim.so")).ready();
    assert!(server.address.starts_with("http://0.0.0.0:"), "{}", server.address);
}

#[test]
fn headers_past_their_limit_get_431() {
    let (server, _folder) = start("");
    let with_header = |bytes: usize| {
        let text = format!("GET /livez HTTP/1.1\r\nconnection: close\r\ncookie: {}\r\n\r\n", "a".repeat(bytes));
        let mut status = [0; 12];
        server.connect(&text).read_exact(&mut status).unwrap();
        String::from_utf8(status.into()).unwrap()
    };
    assert_eq!([60 << 10, 130 << 10].map(with_header), ["HTTP/1.1 200", "HTTP/1.1 431"]);
}

#[test]
fn connections_that_wait_make_room_when_memory_is_spent() {
    let (server, _folder) = start("--client-timeout 600");
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let most_of_a_header = format!("{HALF_A_HEADER}{}", "s".repeat(60 << 10));
    let count = server.metric("request_memory_budget_bytes") as usize / (120 << 10);
    let mut sockets = Vec::from_iter((0..count).map(|_| server.connect(&most_of_a_header)));
    eventually("the first to be closed", || {
        sockets.push(server.connect(""));
        sockets[0].write_all(b"s").err()
    });
    // This client's own idle connection may be closed too, just as it is used again.
    eventually("a probe to pass", || server.is_ready().then_some(()));
    server.assert_within_plan();
    eventually("an answer", || (server.post(TEXT, request(1)).0 == 200).then_some(()));
}

#[test]
fn idle_keep_alive_connections_cannot_keep_requests_out() {
    let (server, _folder) = start("");
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let long = format!("HEAD /livez HTTP/1.1\r\ncookie: {}\r\n\r\n", "a".repeat(60 << 10));
    let count = server.metric("request_memory_budget_bytes") as usize * 3 / 4 / (136 << 10);
    let _idle = Vec::from_iter((0..count).map(|_| server.connect(&long)).inspect(|socket| _ = socket.peek(&mut [0])));
    let padded = request(1).to_string() + &" ".repeat(4 << 20);
    eventually("an answer", || (server.post(TEXT, &padded).0 == 200).then_some(()));
}

#[test]
fn a_disconnect_is_noticed_after_a_stray_line_ending() {
    let (server, _folder) = start("");
    let body = request(199_000).to_string();
    let leaving = server.open(TEXT, Some(body.len()), body + "\r\n");
    server.await_metric("requests_running", 1.0);
    drop(leaving);
    eventually("the request to be cancelled", || server.log().contains("\"cancelled\"").then_some(()));
}

#[test]
fn a_log_that_nobody_reads_loses_lines_and_blocks_nothing() {
    let folder = TinyModel::default().in_folder();
    // The first line, with the address, is passed on. The pipe then stays open, and is never read.
    let pipe = folder.path().join("pipe").display().to_string();
    let setup = format!("mkfifo {pipe} && exec 3<>{pipe} && {{ head -n 1 <{pipe} >&2 & }} && exec 2>{pipe}");
    let mut server = serve(folder.path(), "").after(&setup).ready();
    let loud = format!("{} / HTTP/1.1\r\nconnection: close\r\n\r\n", "A".repeat(50_000));
    for _ in 0..60 {
        assert_mentions(&read_to_string(server.connect(&loud)).unwrap(), &["405"]);
    }
    assert!(server.metric("log_lines_dropped_total") > 0.0);
    assert_eq!(server.complete(request(5))["finish_reason"], "length");
    server.terminate();
    assert_eq!(server.wait(), 0);
}
