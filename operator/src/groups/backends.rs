//! Which pods are behind a model's Service.
//!
//! Workers are ready pods that serve nothing, and no one selector takes leaders and a Deployment's pods but not
//! workers. So while a model moves between a Deployment and groups, the Service has the side with more ready replicas.

use std::collections::BTreeMap;

use crate::names::{POD_INDEX_LABEL, TEMPLATE_HASH_LABEL};
use crate::pods::{ModelPod, Role};

#[derive(Clone, Debug, PartialEq)]
pub enum Backends {
    /// There is no group.
    All,
    Leaders,
    /// The Deployment's pods that have this `pod-template-hash`.
    Singles(String),
}

impl Backends {
    /// `wants_groups` says which side the model is moving to. That side wins a tie.
    pub fn choose(wants_groups: bool, replicas: &[ModelPod]) -> Self {
        let (mut has_groups, mut ready_groups, mut ready_singles) =
            (wants_groups, 0, BTreeMap::<&String, usize>::new());
        for replica in replicas {
            match &replica.role {
                Role::Single { template_hash: Some(hash) } if replica.is_ready() => {
                    *ready_singles.entry(hash).or_default() += 1;
                }
                Role::Single { .. } => {}
                Role::Member(_) | Role::Group { .. } => {
                    has_groups = true;
                    ready_groups += usize::from(replica.is_ready());
                }
            }
        }
        match ready_singles.into_iter().max_by_key(|(_, ready)| *ready) {
            _ if !has_groups => Self::All,
            Some((hash, ready)) if ready >= ready_groups + usize::from(wants_groups) => Self::Singles(hash.clone()),
            _ => Self::Leaders,
        }
    }

    /// What the selector needs beside the model's label.
    pub fn label(&self) -> Option<(String, String)> {
        match self {
            Self::All => None,
            Self::Leaders => Some((POD_INDEX_LABEL.to_owned(), "0".to_owned())),
            Self::Singles(hash) => Some((TEMPLATE_HASH_LABEL.to_owned(), hash.clone())),
        }
    }
}
