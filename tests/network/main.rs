//! The `shardwright` binary with real weights from the hub, and the official clients from PyPI. Run `make test-network`.

mod clients;
mod smollm2;
