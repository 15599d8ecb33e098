//! A pod whose NCCL has to step down.

use serde_json::json;
use shardwright_cluster::{OPERATOR_NAMESPACE, eventually, is_write};

use crate::rest::catch_up;
use crate::{serving_scene, simulated, with};

#[test]
fn the_status_shows_a_step_down_despite_an_api_key_and_is_not_written_again() {
    let (testenv, repo) = serving_scene("collectives", 2);
    testenv.kubectl("create secret generic key --from-literal key=sesame");
    let guarded = json!({"shards": 2, "apiKeySecretRef": {"name": "key", "key": "key"}});
    let model = testenv.apply("tiny", &repo, with(simulated("broken-nvls:1"), guarded));
    model.becomes("Progressing=False", "Complete");
    eventually("the status has the mode", || (model.status()["collectiveMode"] == "nccl-no-nvls").then_some(()));
    assert_eq!(model.pods()[0]["status"]["containerStatuses"][0]["restartCount"], 0);

    catch_up(&testenv);
    let requests = || testenv.cluster.operator_requests(testenv.namespace);
    let settled = requests().len();
    testenv.kubectl(&format!("-n {OPERATOR_NAMESPACE} delete pods --all"));
    // Once at the new operator's start, and once for the pod's answer.
    let reads = || requests()[settled..].iter().filter(|request| request.starts_with("get inferencemodels/")).count();
    eventually("the pod is asked again", || (reads() >= 2).then_some(()));
    catch_up(&testenv);
    assert_eq!(requests().into_iter().skip(settled).filter(|request| is_write(request)).collect::<Vec<_>>(), [""; 0]);

    model.edit(json!({"replicas": 0}));
    model.becomes("Progressing=False", "ScaledToZero");
    assert!(model.status()["collectiveMode"].is_null());
}
