use std::process::Command;

#[test]
fn the_committed_definition_is_the_one_that_the_operator_prints() {
    let printed = Command::new(env!("CARGO_BIN_EXE_shardwright-operator")).arg("crd").output().unwrap();
    assert!(printed.status.success());
    assert!(
        printed.stdout == include_bytes!("../../charts/shardwright/files/inferencemodel.yaml"),
        "the types have changed; run: cargo run -p shardwright-operator crd > crds/inferencemodel.yaml"
    );
}
