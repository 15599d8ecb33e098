use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};
use shardwright_tests::assert_mentions;
use shardwright_tests::server::eventually;
use shardwright_tests::stores::{Action, Authority, PASSWORD, Proxy, Registry, file_names, run};
use tempfile::TempDir;

use crate::{HOST, PADDING_BYTES, SHARD, Variables, assert_same, large_model, model, plan, refusal, serve};

/// The registry's user and password.
const BASIC: &str = "Basic dGVzdGVyOm1hZGUtdXAtcGFzc3dvcmQ=";
const BEARER: &str = "Bearer issued";

fn token_server(registry: &Registry) -> Proxy {
    Proxy::start(&registry.address, |request| match request.contains(BASIC) {
        true => Action::answer("200 OK", r#"{"token": "issued"}"#),
        false => Action::answer("401 Unauthorized", ""),
    })
}

fn challenge(tokens: &Proxy) -> String {
    format!("401 Unauthorized\r\nwww-authenticate: Bearer realm=\"{}\"", tokens.endpoint())
}

fn login(address: &str) -> Variables {
    vec![("DOCKER_AUTH_CONFIG", Registry::login(address, PASSWORD))]
}

/// A layer for each file, of ModelPack's type that ends in `packing`.
fn push_modelpack(registry: &Registry, folder: &Path, name: &str, packing: &str) {
    let (layers, mut annotations, mut arguments) = (TempDir::new().unwrap(), json!({}), String::new());
    for file in file_names(folder) {
        let (layer, kind) = (format!("{file}.layer"), if file.ends_with(".json") { "weight.config" } else { "weight" });
        let target = layers.path().join(&layer);
        match packing {
            "raw" => drop(fs::copy(folder.join(&file), target).unwrap()),
            "tar" => drop(run(Command::new("tar").arg("-cf").arg(target).arg(&file).current_dir(folder))),
            _ => drop(run(Command::new("tar").arg("-czf").arg(target).arg(&file).current_dir(folder))),
        }
        annotations[&layer] = json!({"org.cncf.model.filepath": file});
        arguments += &format!(" {layer}:application/vnd.cncf.model.{kind}.v1.{packing}");
    }
    fs::write(layers.path().join("annotations"), annotations.to_string()).unwrap();
    fs::write(layers.path().join("config"), "{}").unwrap();
    let flags = "--artifact-type application/vnd.cncf.model.manifest.v1+json --annotation-file annotations \
                 --config config:application/vnd.cncf.model.config.v1+json";
    registry.oras(layers.path(), &format!("push {flags} {{}}/{name}{arguments}"));
}

#[test]
fn a_modelpack_of_tar_layers_serves_behind_a_token_that_expires() {
    let (registry, folder) = (Registry::start(HOST, None), model().in_folder());
    push_modelpack(&registry, folder.path(), "m:1", "tar");
    let (tokens, is_first) = (token_server(&registry), AtomicBool::new(true));
    let proxy = Proxy::start(&registry.address, move |request| {
        let has_expired = request.contains("/blobs/") && is_first.swap(false, Relaxed);
        match request.contains(BEARER) && !has_expired {
            true => Action::Rewrite(request.replace(BEARER, BASIC)),
            false => Action::answer(&challenge(&tokens), ""),
        }
    });
    let uri = format!("oci://{}/m:1", proxy.address);
    assert_same(&uri, folder.path(), &login(&proxy.address));
    assert_mentions(&plan(&uri, &vec![]).unwrap_err(), &["wants a login"]);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn artifacts_are_served_and_only_compressed_ones_are_read_whole_to_be_sized() {
    let (registry, folder) = (Registry::start(HOST, None), large_model(1));
    registry.push_files(folder.path(), "m:files");
    let (parent, name) = (folder.path().parent().unwrap(), folder.path().file_name().unwrap());
    registry.oras(parent, &format!("push {{}}/m:folder {}", name.display()));
    for (tag, packing) in [("raw", "raw"), ("tar", "tar"), ("gzip", "tar+gzip")] {
        push_modelpack(&registry, folder.path(), &format!("m:{tag}"), packing);
    }
    for (tag, is_compressed) in [("files", false), ("raw", false), ("tar", false), ("gzip", true), ("folder", true)] {
        let proxy = Proxy::start(&registry.address, |_| Action::Pass);
        let (uri, variables) = (format!("oci://{}/m:{tag}", proxy.address), login(&proxy.address));
        plan(&uri, &variables).unwrap();
        let expected = if is_compressed { PADDING_BYTES..PADDING_BYTES * 2 } else { 0..200_000 };
        assert!(expected.contains(&(proxy.bytes() as usize)), "{tag}: {} bytes", proxy.bytes());
        let commit = assert_same(&uri, folder.path(), &variables);
        assert_eq!(commit, registry.oras(parent, &format!("resolve {{}}/m:{tag}")).trim());
    }
}

#[test]
fn a_modelcar_is_what_its_layers_add_up_to_in_any_format_and_behind_an_index() {
    let (registry, folder, stale) = (Registry::start(HOST, None), model().in_folder(), model().in_folder());
    // It would be read in place of the shards, but an upper layer removes it.
    fs::write(stale.path().join("model.safetensors"), "stale").unwrap();
    fs::write(stale.path().join("config.json"), "stale").unwrap();
    registry.build_modelcar(stale.path(), "base");
    let container = registry.buildah("from --pull-never base");
    let models = Path::new(&registry.buildah(&format!("mount {container}"))).join("models");
    fs::remove_file(models.join("model.safetensors")).unwrap();
    fs::remove_file(models.join("config.json")).unwrap();
    fs::copy(folder.path().join("config.json"), models.join("blob")).unwrap();
    std::os::unix::fs::symlink("blob", models.join("config.json")).unwrap();
    std::os::unix::fs::symlink("/etc/passwd", models.join("generation_config.json")).unwrap();
    registry.buildah(&format!("commit --rm {container} car"));

    registry.buildah("manifest create list");
    registry.buildah("manifest add --arch arm64 list base");
    registry.buildah("manifest add --arch amd64 list car");
    for (name, push, words) in [
        ("zstd", "push --compression-format zstd car", "tar+zstd"),
        ("docker", "push --format v2s2 car", "tar.gzip"),
        ("index", "manifest push --all list", "arm64"),
    ] {
        // Without it, buildah would reuse the layers of the last push.
        let registry_of_its_own = Registry::start(HOST, None);
        let address = &registry_of_its_own.address;
        registry.buildah(&format!("{push} docker://{address}/{name}"));
        assert_mentions(
            &registry_of_its_own.oras(folder.path(), &format!("manifest fetch {{}}/{name}:latest")),
            &[words],
        );
        assert_same(&format!("oci://{address}/{name}"), folder.path(), &login(address));
    }
}

#[test]
fn a_moved_tag_leaves_a_commit_as_it_was_until_its_manifest_is_deleted() {
    let (registry, folder) = (Registry::start(HOST, None), model().in_folder());
    let (uri, variables) = (format!("oci://{}", registry.push_files(folder.path(), "m:1")), login(&registry.address));
    let commit = registry.oras(folder.path(), "resolve {}/m:1").trim().to_owned();
    fs::remove_file(folder.path().join(SHARD)).unwrap();
    registry.push_files(folder.path(), "m:1");
    assert_mentions(&refusal(&uri, "", &variables), &[&format!("has no {SHARD}")]);

    let (pinned, cache) = (format!("--revision {commit}"), TempDir::new().unwrap());
    assert_eq!(serve(&uri, cache.path(), &pinned, &variables).ready().get("/info").1["commit"], Value::from(&*commit));
    registry.oras(folder.path(), &format!("manifest delete --force {{}}/m@{commit}"));
    assert_mentions(&refusal(&uri, &pinned, &variables), &["the pinned manifest", "replan"]);
    assert_mentions(&refusal(&uri, "--revision main", &variables), &["--revision must be sha256:"]);
}

#[test]
fn what_is_wrong_with_the_reference_the_login_or_tls_is_named() {
    let (authority, folder) = (Authority::create(), model().in_folder());
    let registry = Registry::start(HOST, Some(&authority));
    let (uri, address) = (format!("oci://{}", registry.push_files(folder.path(), "m:1")), &registry.address);
    let tls = vec![("SHARDWRIGHT_OCI_PLAIN_HTTP", "false".to_owned())];
    let trusting =
        [tls.clone(), vec![("SHARDWRIGHT_HUB_CA", fs::read_to_string(authority.pem_file()).unwrap())]].concat();
    let good = [trusting.clone(), login(address)].concat();
    let wrong = [trusting.clone(), vec![("DOCKER_AUTH_CONFIG", Registry::login(address, "wrong-password"))]].concat();
    for (uri, variables, words) in [
        (uri.clone(), [tls, login(address)].concat(), "certificate"),
        (uri.clone(), trusting.clone(), "the registry wants a login"),
        (uri.clone(), wrong, "is wrong, or may not pull"),
        (uri.replace("m:1", "m:2"), good.clone(), "no such repository, tag or digest"),
        (uri.replace("m:1", "My Model"), good.clone(), "expected oci://REGISTRY/REPOSITORY:TAG"),
    ] {
        let error = plan(&uri, &variables).unwrap_err();
        assert_mentions(&error, &[&uri, words]);
        assert!(!error.contains("-password"), "{error}");
    }
    plan(&uri, &good).unwrap();

    let home = TempDir::new().unwrap();
    fs::create_dir(home.path().join(".docker")).unwrap();
    fs::write(home.path().join(".docker/config.json"), format!("\u{feff}{}", Registry::login(address, PASSWORD)))
        .unwrap();
    plan(&uri, &[trusting, vec![("HOME", home.path().display().to_string())]].concat()).unwrap();
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_damaged_layer_is_refused_however_it_is_packed() {
    let folder = large_model(1);
    for (packing, words) in [("raw", "SHA-256"), ("tar", "does not match its digest"), ("tar+gzip", "layer")] {
        let (registry, cache) = (Registry::start(HOST, None), TempDir::new().unwrap());
        push_modelpack(&registry, folder.path(), "m:1", packing);
        registry.damage_largest_blob();
        // Nothing that the first start leaves in the cache may let the second pass.
        for _ in 0..2 {
            let launch = serve(&format!("oci://{}/m:1", registry.address), cache.path(), "", &login(&registry.address));
            assert_mentions(&launch.refusal(), &[words]);
        }
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_registry_that_ignores_ranges_or_cuts_a_connection_still_serves() {
    let (registry, folder) = (Registry::start(HOST, None), large_model(1));
    for (tag, packing) in [("raw", "raw"), ("tar", "tar"), ("gzip", "tar+gzip")] {
        push_modelpack(&registry, folder.path(), &format!("m:{tag}"), packing);
        let simple = Proxy::start(&registry.address, |request| Action::Rewrite(request.replace("range:", "ignored:")));
        let is_first = AtomicBool::new(true);
        let flaky = Proxy::start(&registry.address, move |request| {
            let start = request.split_once("bytes=").and_then(|(_, range)| range.split('-').next()?.parse().ok());
            let is_deep = start.is_some_and(|start: usize| (1 << 20..PADDING_BYTES).contains(&start));
            if is_deep && is_first.swap(false, Relaxed) { Action::CutAfter(5000) } else { Action::Pass }
        });
        for Proxy { address, .. } in [&simple, &flaky] {
            assert_same(&format!("oci://{address}/m:{tag}"), folder.path(), &login(address));
        }
    }
}

#[test]
fn a_token_server_that_fails_is_not_taken_for_a_wrong_login() {
    let (registry, folder, cache) = (Registry::start(HOST, None), model().in_folder(), TempDir::new().unwrap());
    registry.push_files(folder.path(), "m:1");
    let failures_left = Arc::new(AtomicUsize::new(usize::MAX));
    let (left, is_first) = (failures_left.clone(), AtomicBool::new(true));
    let tokens = Proxy::start(&registry.address, move |_| {
        match left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) {
            Ok(3..) => Action::answer("503 Service Unavailable", "<h1>503 Service Unavailable</h1>"),
            Ok(_) => Action::answer("503 Service Unavailable", ""),
            Err(_) => Action::answer("200 OK", r#"{"token": "issued"}"#),
        }
    });
    let left = failures_left.clone();
    let proxy = Proxy::start(&registry.address, move |request| {
        if request.contains("/blobs/") && is_first.swap(false, Relaxed) {
            left.store(2, Relaxed);
        }
        match request.contains(BEARER) && left.load(Relaxed) == 0 {
            true => Action::Rewrite(request.replace(BEARER, BASIC)),
            false => Action::answer(&challenge(&tokens), ""),
        }
    });
    let (uri, variables) = (format!("oci://{}/m:1", proxy.address), login(&proxy.address));
    assert_mentions(&plan(&uri, &variables).unwrap_err(), &["token server is down"]);
    failures_left.store(0, Relaxed);
    serve(&uri, cache.path(), "", &variables).ready();
}

#[test]
fn a_plain_layer_of_several_shards_is_checked_whole_and_fetched_once() {
    let (registry, folder, layer) = (Registry::start(HOST, None), large_model(1), TempDir::new().unwrap());
    run(Command::new("tar").arg("-cf").arg(layer.path().join("all")).arg(".").current_dir(&folder));
    registry.oras(layer.path(), "push {}/m:1 all:application/vnd.cncf.model.weight.v1.tar");
    let proxy = Proxy::start(&registry.address, |_| Action::Pass);
    let (uri, variables) = (format!("oci://{}/m:1", proxy.address), login(&proxy.address));
    serve(&uri, TempDir::new().unwrap().path(), "", &variables).ready();
    assert!(proxy.bytes() < layer.path().join("all").metadata().unwrap().len() + 200_000, "{}", proxy.bytes());

    registry.damage_largest_blob();
    assert_mentions(&refusal(&uri, "", &variables), &["does not match its digest"]);
}

#[test]
fn compressed_layers_show_as_the_download_of_the_weights() {
    let (registry, cache, gate) = (Registry::start(HOST, None), TempDir::new().unwrap(), Arc::new(OnceLock::new()));
    push_modelpack(&registry, large_model(1).path(), "m:1", "tar+gzip");
    let opened = gate.clone();
    let proxy = Proxy::start(&registry.address, move |request| {
        if request.contains(&format!("bytes={}-", 8 << 20)) {
            opened.wait();
        }
        Action::Pass
    });
    let server = serve(&format!("oci://{}/m:1", proxy.address), cache.path(), "", &login(&proxy.address)).start();
    let weights = eventually("progress", || {
        Some(server.get("/readyz").1["weights"].clone()).filter(|weights| weights["doneBytes"].as_u64() > Some(1 << 20))
    });
    assert!(weights["doneBytes"].as_u64() < weights["totalBytes"].as_u64(), "{weights}");
    gate.set(()).unwrap();
}
