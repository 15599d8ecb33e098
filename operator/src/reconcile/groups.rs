//! Does for groups what the Deployment controller does for pods: starts and stops them until the revision has its
//! replicas. It also releases a group that stays partly scheduled, and replaces one that cannot recover.

use std::mem;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::jiff::Timestamp;
use shardwright_crds::Revision;

use super::Reconciler;
use super::apply::ApplyError;
use super::state::Wait;
use crate::build::GroupBuilder;
use crate::fleet::Room;
use crate::groups::release::{self, Outlook};
use crate::groups::{Group, SetState};
use crate::pods::{ModelPod, Role, TemplateId};
use crate::reason::Reason;
use crate::rollout::{Strategy, quota};

/// Each start takes several requests, and causes another reconcile, which goes on.
const STARTS_AT_ONCE: usize = 8;

impl Reconciler<'_> {
    /// If `revision` is for one node, its Deployment has been applied, and only the earlier groups are left to stop.
    /// Without a `strategy`, the groups that there are are only looked after.
    pub(super) async fn apply_groups(
        &mut self,
        revision: &Revision,
        strategy: Option<&Strategy>,
    ) -> Result<(), ApplyError> {
        let (sets, pods) = (self.observed.group_sets.clone(), self.observed.pods.clone());
        if sets.is_empty() && !revision.plan.spans_nodes() {
            return Ok(());
        }
        let (template, replicas) = (self.builder(&revision.plan).pod_template(revision), self.observed.replicas());
        let step = strategy
            .map(|each| each.step(self.spec.rollout.as_ref(), &replicas, &template, self.spec.replicas))
            .unwrap_or_default();
        let is_group = |replica: &&ModelPod| matches!(replica.role, Role::Group { .. });
        let (stopping, singles): (Vec<&ModelPod>, Vec<_>) = step.stop.into_iter().partition(is_group);
        let mut starts = Vec::new();
        if revision.plan.spans_nodes() {
            self.shrink_deployment(singles.len()).await?;
            starts.extend(self.free_names(revision).take(step.start.min(STARTS_AT_ONCE)));
        }

        let earlier_waits = mem::take(&mut self.state.group_waits);
        let mut room = self.room(revision);
        let mut result = Ok(());
        for group in sets.iter().map(|set| Group::of(set, &pods)) {
            let name = &group.set.name;
            let tended = match group.set.state {
                SetState::Stopped if group.members().is_empty() && !starts.contains(name) => {
                    self.delete_group(group.set).await
                }
                SetState::Stopped | SetState::Deleted => Ok(()),
                _ if stopping.iter().any(|replica| replica.name == *name) => self.scale_to_zero(group.set, None).await,
                _ => {
                    let wait = wait_of(&group).map(|wait| (name.clone(), wait));
                    let since = wait.map(|wait| {
                        let since = earlier_waits.get(&wait).copied().unwrap_or_else(Instant::now);
                        *self.state.group_waits.entry(wait).or_insert(since)
                    });
                    self.tend(&group, since, (revision, &template), &mut room).await
                }
            };
            // A fault of one group must not keep another from giving up its GPUs.
            result = result.and(tended);
        }
        result?;
        for name in starts {
            self.start_group(&name, (&revision.plan, &template), room.take().as_deref()).await?;
        }
        Ok(())
    }

    /// Looks after a group that is to stay. `since` is when its [`Wait`] began.
    async fn tend(
        &mut self,
        group: &Group<'_>,
        since: Option<Instant>,
        (revision, template): (&Revision, &PodTemplateSpec),
        room: &mut Room,
    ) -> Result<(), ApplyError> {
        let (set, is_current) = (group.set, TemplateId::of(template).as_ref() == Some(&group.set.template));
        if self.cannot_recover(group).await? {
            return self.scale_to_zero(set, None).await;
        }
        let is_due = since.is_some_and(|since| self.is_due(group, since, template, room));
        match set.state {
            SetState::Running if is_due => {
                let cause = group.unschedulable().or(self.observed.group_refusal.clone());
                let cause = cause.map(|cause| format!(" {cause}")).unwrap_or_default();
                let why =
                    format!("Group {} has given up its nodes until all its members can have one.{cause}", set.name);
                tracing::info!("{}: {why}", self.observed.key);
                self.scale_to_zero(set, Some(why)).await
            }
            SetState::Running => self.repair_group(set, is_current.then_some((&revision.plan, template))).await,
            _ if !is_current => self.scale_to_zero(set, None).await,
            _ if is_due => self.start_group(&set.name, (&revision.plan, template), room.take().as_deref()).await,
            _ => Ok(()),
        }
    }

    /// Whether it is time to release a partly scheduled group, or to start a released one.
    fn is_due(&mut self, group: &Group, since: Instant, template: &PodTemplateSpec, room: &Room) -> bool {
        let set = group.set;
        let outlook = {
            let cache = self.context.watch.cache();
            let has_quota =
                quota::admits(cache.fleet.quotas(self.observed.namespace()), template, group.missing_pods());
            Outlook {
                is_behind: release::is_behind(set, &cache.group_sets, &cache.pods),
                may_get_nodes: has_quota && (self.spec.gpu.is_some() || !cache.fleet.platforms().is_empty()),
                fits: if has_quota { set.pool.as_ref().map(|_| room.replicas() > 0) } else { Some(false) },
            }
        };
        let limit = if set.state == SetState::Running { outlook.patience() } else { outlook.pause() };
        let left = limit.checked_sub(since.elapsed());
        // Another model's group may start or stop waiting meanwhile, which wakes nobody.
        self.requeue(left.map(|left| left.min(release::SHORT)));
        left.is_none()
    }

    /// A member is lost with its node, or the key is gone. A new key would not be the one that running members have.
    async fn cannot_recover(&mut self, group: &Group<'_>) -> kube::Result<bool> {
        let until_lost = group.time_until_lost(&self.context.watch.cache().fleet, Timestamp::now());
        let lacks_a_reference = group
            .members()
            .iter()
            .flat_map(|pod| &pod.failure)
            .any(|cause| cause.reason == Reason::ContainerNotCreated);
        let why = match until_lost {
            Some(Duration::ZERO) => "a member was lost with its node",
            _ if lacks_a_reference && !self.has_key(group.set).await? => "its Secret is gone",
            _ => {
                self.requeue(until_lost);
                return Ok(false);
            }
        };
        tracing::warn!("{}: replacing group {}, since {why}", self.observed.key, group.set.name);
        Ok(true)
    }

    /// The names that no replica and no pod has, so that no member of an earlier group can join a new one.
    fn free_names(&self, revision: &Revision) -> impl Iterator<Item = String> {
        let names = (0..).map(|index| GroupBuilder::name(&self.observed.metadata, &revision.pod_template, index));
        names.filter(|name| {
            let has_set =
                self.observed.group_sets.iter().any(|set| set.name == *name && set.state != SetState::Stopped);
            !has_set && !self.observed.pods.iter().filter_map(ModelPod::member).any(|member| member.group == *name)
        })
    }

    fn room(&self, revision: &Revision) -> Room {
        self.context.watch.cache().fleet.room(&revision.plan, &self.plan_input().placement(), |_| false)
    }
}

fn wait_of(group: &Group) -> Option<Wait> {
    match group.set.state {
        SetState::Released(_) if group.members().is_empty() => Some(Wait::Released),
        _ => group.is_partly_scheduled().then_some(Wait::PartlyScheduled),
    }
}
