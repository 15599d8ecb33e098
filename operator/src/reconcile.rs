//! One pass over one resource.

use std::time::Duration;

use kube::{Api, Client};
use kube_runtime::controller::Action;
use shardwright_crds::{Device, InferenceModelSpec, Plan};

use crate::apply::apply;
use crate::build::{Blueprint, Replacement, Settings};
use crate::nodes::NodeWatch;
use crate::observe::{Observed, observe};
use crate::planning::{self, Reason, Unplanned};
use crate::source::Sources;
use crate::status::{self, Outcome, Trouble};

/// No watch tells when someone else's object, or a quota, is out of the way.
const RETRY_WHEN_BLOCKED: Duration = Duration::from_secs(5);

pub struct Context {
    pub client: Client,
    pub nodes: NodeWatch,
    pub sources: Sources,
    pub settings: Settings,
}

pub async fn reconcile(namespace: &str, name: &str, context: &Context) -> kube::Result<Action> {
    let Some(mut observed) = observe(&context.client, namespace, name).await? else {
        return Ok(Action::await_change());
    };
    let outcome = match decide(&observed, context).await {
        Ok((spec, plan)) => carry_out(&spec, plan, &mut observed, context).await?,
        Err(unplanned) => Outcome::Unplanned(unplanned),
    };
    status::publish(&context.client, &observed, status::assess(&observed, &outcome)).await?;

    let retry_after = match outcome {
        Outcome::Applied(_) => None,
        Outcome::Blocked(..) => Some(RETRY_WHEN_BLOCKED),
        Outcome::Unplanned(unplanned) => unplanned.retry_after,
    };
    Ok(retry_after.map_or_else(Action::await_change, Action::requeue))
}

/// Keeps the plan in force if it can, without asking the hub, and otherwise makes another.
async fn decide(observed: &Observed, context: &Context) -> Result<(InferenceModelSpec, Plan), Unplanned> {
    let unreadable = |error| Reason::InvalidSpec.because(format!("The spec cannot be read: {error}."));
    let spec = observed.spec.as_ref().map_err(unreadable)?.clone();
    let in_force = observed.status.plan.as_ref();
    if let Some(plan) = in_force.filter(|plan| can_run(plan, &spec, observed, context)) {
        return Ok((spec, plan.clone()));
    }

    let secrets = Api::namespaced(context.client.clone(), observed.metadata.namespace.as_deref().unwrap_or_default());
    let uid = observed.metadata.uid.clone().unwrap_or_default();
    let source = context.sources.inspect(uid, planning::pinned_source(&spec, in_force), secrets).await?;
    let plan = planning::plan(&spec, &source, &context.nodes.snapshot(), in_force)?;
    Ok((spec, plan))
}

/// Whether `plan` is the plan for `spec`, and its pods have a node to run on.
fn can_run(plan: &Plan, spec: &InferenceModelSpec, observed: &Observed, context: &Context) -> bool {
    let template = Blueprint { model: &observed.metadata, spec, plan, settings: &context.settings }.pod_template();
    planning::still_holds(plan, spec, &context.nodes.snapshot(), &status::occupied_nodes(&observed.pods, &template))
}

async fn carry_out(
    spec: &InferenceModelSpec,
    plan: Plan,
    observed: &mut Observed,
    context: &Context,
) -> kube::Result<Outcome> {
    if let Some(kind) = &observed.name_taken_by {
        let message =
            format!("A {kind} of this name exists that this resource does not own. Delete it, or choose another name.");
        return Ok(Outcome::Blocked(plan, Trouble { reason: "NameConflict", message }));
    }
    let blueprint = Blueprint { model: &observed.metadata, spec, plan: &plan, settings: &context.settings };
    // A new pod may need the very GPUs that an old one holds, unless it waits for a node that is yet to come.
    let may_compete = spec.device == Device::Cuda && can_run(&plan, spec, observed, context);
    let deployment =
        blueprint.deployment(if may_compete { Replacement::StopOldFirst } else { Replacement::StartNewFirst });
    let applied = async {
        observed.deployment = Some(apply(&context.client, deployment, observed.deployment.as_ref()).await?);
        apply(&context.client, blueprint.service(), observed.service.as_ref()).await
    };
    match applied.await {
        Ok(service) => {
            observed.service = Some(service);
            Ok(Outcome::Applied(plan))
        }
        // Only the API server knows all the rules for the fields that go to the pods.
        Err(kube::Error::Api(refusal)) if refusal.is_invalid() => {
            Ok(Outcome::Unplanned(Reason::InvalidSpec.because(refusal.message)))
        }
        Err(kube::Error::Api(refusal)) if matches!(refusal.code, 400 | 403) => {
            Ok(Outcome::Blocked(plan, Trouble { reason: "AdmissionDenied", message: refusal.message }))
        }
        Err(error) => Err(error),
    }
}
