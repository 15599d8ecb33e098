//! The chart is installed by helm, the operator runs as a pod under its own RBAC, and every namespace enforces
//! the `restricted` Pod Security Standard. Needs root, and the tools from `scripts/install-tools cluster`.

mod changes;
mod chart;
mod planning;
mod rest;
mod schema;
mod serving;
mod sources;
