//! What was released keeps working. These tests need no root, network, simulator or cluster.

mod programs;
