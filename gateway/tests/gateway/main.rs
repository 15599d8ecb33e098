//! The gateway over real sockets, between a client and stand-ins for pods and for the operator.

mod forwarding;
mod limits;
mod scene;
mod waiting;
