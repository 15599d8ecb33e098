//! Converts between the CRD's tasks and the planner's.

use shardwright_crds as crds;
use shardwright_planner::Task;

pub fn to_planner(task: crds::Task) -> Task {
    match task {
        crds::Task::Generate => Task::Generate,
        crds::Task::Embed => Task::Embed,
        crds::Task::Rerank => Task::Rerank,
    }
}

/// `None` for a task that the CRD lacks.
pub fn from_planner(task: Task) -> Option<crds::Task> {
    [crds::Task::Generate, crds::Task::Embed, crds::Task::Rerank].into_iter().find(|&each| to_planner(each) == task)
}
