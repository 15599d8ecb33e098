//! Today's operator takes over the models of a release.
//!
//! A clone has no released image, so the pods run today's runtime under that image's name, with the released flags.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use shardwright_cluster::{TestEnv, eventually};

use super::fixtures::{RELEASES, read, recording, stored_objects};
use super::stage::{RELEASED_IMAGE, Stage};
use super::stored::{OWNED, includes, record, restore};
use super::{ask_operator, list, name_of};
use crate::continuation;

/// Those whose spec has a plan, and so follow `replicas`.
const PLANNED: [&str; 7] = ["cpu", "volume", "measured", "sliding", "experts", "dra", "every-field"];

#[test]
fn a_new_operator_restarts_no_pod_of_the_first_release_and_scales_its_models() {
    match recording() {
        Some(release) => record(&release),
        None => upgrade_from(RELEASES[0]),
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_new_operator_restarts_no_pod_of_the_later_releases_and_scales_their_models() {
    RELEASES[1..].iter().for_each(|release| upgrade_from(release));
}

fn upgrade_from(release: &str) {
    let stage = Stage::new(release, "a10g");
    let testenv = &stage.testenv;
    testenv.upgrade("--set operator.replicas=0");
    let released = stored_objects(release);
    restore(testenv, &released);
    let upgrade =
        Upgrade { testenv, pods: await_pods(testenv, 1), replica_sets: uids(&list(testenv, "replicasets")), released };
    testenv.kubectl("wait deployment/cpu deployment/volume --for condition=Available --timeout 3m");

    testenv.upgrade("");
    upgrade.await_first_pass();
    upgrade.assert_undisturbed("after the first pass");
    for name in PLANNED {
        testenv.model(name).edit(json!({"rollout": {"maxSurge": 3}}));
    }
    await_observed(testenv);
    upgrade.assert_undisturbed("after an edit that needs no new pod");

    upgrade.scales_up();
    upgrade.scales_from_zero();
    upgrade.scale(0);
    upgrade.removes_fields_that_the_release_set();
    upgrade.rebuilds_deleted_deployments();
    upgrade.plans_anew_for_the_released_image(release);
}

struct Upgrade<'a> {
    testenv: &'a TestEnv,
    /// The fixture's objects.
    released: Vec<Value>,
    /// The uids from before the upgrade.
    replica_sets: BTreeSet<String>,
    pods: BTreeSet<String>,
}

impl Upgrade<'_> {
    fn released(&self, kind: &str, name: &str) -> &Value {
        self.released.iter().find(|object| object["kind"] == kind && name_of(object) == name).unwrap()
    }

    /// The restored statuses look current already, so only the operator's metrics show that it has seen each model.
    fn await_first_pass(&self) {
        let models = self.released.iter().filter(|object| object["kind"] == "InferenceModel").count();
        eventually("the operator has seen every model", || {
            let metrics = ask_operator(self.testenv, "/metrics").ok()?;
            let counts = metrics.lines().filter(|line| line.starts_with("shardwright_operator_models{"));
            let seen: usize = counts.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum();
            (seen >= models).then_some(())
        });
        await_observed(self.testenv);
    }

    /// Every object and plan is as the release left it, and no ReplicaSet has been added.
    #[track_caller]
    fn assert_objects_kept(&self, when: &str) {
        let live = list(self.testenv, &format!("inferencemodels,{OWNED}"));
        let names = |objects: &[Value]| {
            BTreeSet::from_iter(objects.iter().map(|object| format!("{} {}", object["kind"], name_of(object))))
        };
        assert_eq!(names(&live), names(&self.released), "{when}");
        for object in &live {
            let kind = object["kind"].as_str().unwrap();
            let (released, what) = (self.released(kind, name_of(object)), format!("{kind} {} {when}", name_of(object)));
            match kind {
                "Deployment" => assert_eq!(object["spec"]["template"], released["spec"]["template"], "{what}"),
                "InferenceModel" => {
                    for field in ["plan", "source", "measurements", "observedReplan", "endpoint", "selector"] {
                        let (now, then) = (&object["status"][field], &released["status"][field]);
                        assert!(includes(now, then), "status.{field} of {what} was {then}, and is {now}");
                    }
                    assert_eq!(verdict(object), verdict(released), "{what}");
                }
                "Service" => {
                    let route =
                        |service: &Value| ["selector", "ports", "type"].map(|field| service["spec"][field].clone());
                    assert_eq!(route(object), route(released), "{what}");
                }
                _ => assert_eq!(object["spec"], released["spec"], "{what}"),
            }
        }
        assert_eq!(uids(&list(self.testenv, "replicasets")), self.replica_sets, "ReplicaSets {when}");
    }

    /// Also, each pod from before the upgrade is still there, and no container has restarted.
    #[track_caller]
    fn assert_undisturbed(&self, when: &str) {
        self.assert_objects_kept(when);
        let pods = active_pods(self.testenv);
        assert!(uids(&pods).is_superset(&self.pods), "a pod was replaced {when}");
        for pod in &pods {
            let restarts = pod["status"]["containerStatuses"][0]["restartCount"].as_u64().unwrap_or(0);
            assert_eq!(restarts, 0, "restarts of {} {when}", name_of(pod));
            self.assert_runs_as_released(pod["metadata"]["labels"]["shardwright.dev/model"].as_str().unwrap(), pod);
        }
    }

    /// The released runtime refuses a flag that it does not know.
    #[track_caller]
    fn assert_runs_as_released(&self, model: &str, pod: &Value) {
        let released = &self.released("Deployment", model)["spec"]["template"];
        for field in ["image", "command", "args", "env"] {
            let [now, then] = [pod, released].map(|pod| &pod["spec"]["containers"][0][field]);
            assert_eq!(now, then, "{field} of {model}");
        }
    }

    fn scale(&self, replicas: usize) {
        self.testenv.kubectl(&format!("scale imodel {} --replicas {replicas}", PLANNED.join(" ")));
        await_pods(self.testenv, replicas);
        await_observed(self.testenv);
    }

    fn scales_up(&self) {
        self.scale(2);
        self.testenv.kubectl("wait imodel/cpu imodel/volume --for jsonpath={.status.readyReplicas}=2 --timeout 3m");
        for name in ["cpu", "volume"] {
            continuation(&self.testenv.model(name), name);
        }
        self.assert_undisturbed("after scaling up");
    }

    /// With no pod left, nothing but the status ties a model to its plan.
    fn scales_from_zero(&self) {
        self.scale(0);
        // No kubelet will end the pods of the other nodes, and free their GPUs.
        self.testenv.kubectl("delete pods --force -l shardwright.dev/model!=edited");
        self.scale(1);
        self.assert_objects_kept("after scaling from zero");
    }

    /// The template is then built anew, from the released status alone.
    fn rebuilds_deleted_deployments(&self) {
        self.testenv.kubectl(&format!("delete deployments {}", PLANNED.join(" ")));
        for name in PLANNED {
            self.testenv.kubectl(&format!("wait deployment/{name} --for create --timeout 3m"));
            self.assert_runs_as_released(name, &self.testenv.model(name).deployment()["spec"]["template"]);
        }
    }

    /// Server-side apply leaves a field in place while another manager has it, and the release is another manager.
    fn removes_fields_that_the_release_set(&self) {
        let model = self.testenv.model("every-field");
        model.edit(json!({"podLabels": null, "podAnnotations": null, "nodeSelector": null, "runtimeClassName": null}));
        model.becomes("Planned=True", "Fits");
        let template = model.deployment()["spec"]["template"].take();
        for field in
            ["/metadata/labels/team", "/metadata/annotations/owner", "/spec/nodeSelector", "/spec/runtimeClassName"]
        {
            assert!(self.released("Deployment", "every-field")["spec"]["template"].pointer(field).is_some());
            assert_eq!(template.pointer(field), None, "{field}");
        }
        // Its spec pins the released image.
        self.assert_runs_as_released("every-field", &template);
    }

    /// The released runtime keeps every token of a sliding-window layer, so it holds no longer a context than before.
    fn plans_anew_for_the_released_image(&self, release: &str) {
        let (model, released) = (self.testenv.model("sliding"), self.released("Deployment", "sliding"));
        let context_of = |deployment: &Value| {
            let [mut now, mut then] =
                [deployment, released].map(|each| each["spec"]["template"]["spec"]["containers"][0].clone());
            let [context, _] = [&mut now, &mut then].map(|container| {
                let arguments = container["args"].as_array_mut().unwrap();
                let at = arguments.iter().position(|argument| argument == "--max-context").expect("--max-context");
                arguments.remove(at + 1).as_str().unwrap().parse::<u64>().unwrap()
            });
            assert_eq!([&now["image"], &now["args"]], [&then["image"], &then["args"]]);
            context
        };
        model.edit(json!({"replicas": 1, "runtimeImage": RELEASED_IMAGE}));
        model.becomes("Planned=True", "Fits");
        let (edited, at_release) = (context_of(&model.deployment()), context_of(released));
        assert!(edited <= at_release, "the release fitted {at_release} tokens, and is now given {edited}");

        // The pod fails as the released runtime does on a GPU that is smaller than was planned.
        let exit = json!({"exitCode": 1, "reason": "Error", "message": read(&format!("{release}/termination.txt"))});
        let container = json!({
            "name": "runtime", "image": RELEASED_IMAGE, "imageID": "", "ready": false, "restartCount": 1,
            "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": exit},
        });
        let wanted = model.deployment()["spec"]["template"]["metadata"]["annotations"].take();
        let is_current = |pod: &Value| includes(&pod["metadata"]["annotations"], &wanted);
        let pod = eventually("the edited model has a pod", || model.pods().into_iter().find(is_current));
        let patch = format!("patch pod/{} --subresource status --type merge --patch-file /dev/stdin", name_of(&pod));
        self.testenv.try_kubectl(&patch, &json!({"status": {"containerStatuses": [container]}})).unwrap();
        eventually("the measurement is planned for", || model.plan().get("measurement").map(drop));
        assert!(context_of(&model.deployment()) < edited);
    }
}

fn verdict(model: &Value) -> [&Value; 2] {
    let conditions = model["status"]["conditions"].as_array().unwrap();
    let planned = conditions.iter().find(|condition| condition["type"] == "Planned").unwrap();
    [&planned["status"], &planned["reason"]]
}

fn uids(objects: &[Value]) -> BTreeSet<String> {
    objects.iter().map(|object| format!("{} {}", name_of(object), object["metadata"]["uid"])).collect()
}

fn active_pods(testenv: &TestEnv) -> Vec<Value> {
    let pods = list(testenv, "pods -l shardwright.dev/model").into_iter();
    pods.filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).collect()
}

/// Waits until each planned model has so many pods on nodes, and returns the uids of all pods.
#[track_caller]
fn await_pods(testenv: &TestEnv, replicas: usize) -> BTreeSet<String> {
    eventually(&format!("each model has {replicas} pods on nodes"), || {
        let pods = active_pods(testenv);
        let placed = |name: &str| {
            let own = pods.iter().filter(|pod| pod["metadata"]["labels"]["shardwright.dev/model"] == name);
            own.filter(|pod| pod["spec"]["nodeName"].is_string()).count()
        };
        (PLANNED.iter().all(|name| placed(name) == replicas) && placed("edited") == 1).then(|| uids(&pods))
    })
}

/// Waits until the operator and the Deployment controller have answered every edit.
#[track_caller]
fn await_observed(testenv: &TestEnv) {
    eventually("every edit is observed", || {
        let is_observed = |object: &Value| object["status"]["observedGeneration"] == object["metadata"]["generation"];
        list(testenv, "inferencemodels,deployments").iter().all(is_observed).then_some(())
    });
}
