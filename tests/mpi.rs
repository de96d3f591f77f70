//! Tests of PMI-1, by which the ranks of an MPI program find one another.

use crate::harness::*;

/// A script that speaks PMI-1. Each rank stores a value, waits at the barrier, and prints the next rank's
/// value. It does this twice.
const RING: &str = r#"ask() { echo "cmd=$1" >&$PMI_FD; read -r reply <&$PMI_FD; }
ask 'init pmi_version=1 pmi_subversion=1'
[ "$1" != $PMI_RANK ] || exit 0
for round in a b; do
  ask "put kvsname=job key=$round$PMI_RANK value=$round on $BERTH_NODE"; ask barrier_in
  ask "get kvsname=job key=$round$(((PMI_RANK + 1) % PMI_SIZE))"; echo "$PMI_RANK ${reply#*value=}"
done
ask finalize"#;

#[test]
fn tasks_and_steps_exchange_values_across_nodes_and_a_deserter_ends_them_all() {
    let cluster = Cluster::start(&[]);
    cluster.write("ring", RING);
    let lines = [(0, 0), (1, 1), (2, 2), (3, 0)]
        .map(|(rank, node)| format!("{rank} a on node{node}\n{rank} b on node{node}\n"));
    for piped in ["", "-i"] {
        assert_eq!(cluster.sh(&format!("berth run {piped} -N3 -n4 bash ring | sort")).ok(), lines.concat());
        let deserted = cluster.sh(&format!("berth run {piped} -N3 -n4 bash ring 2"));
        assert!(
            deserted.code != 0 && deserted.err.contains("MPI rank 2 ended without MPI_Finalize"),
            "{deserted:?}"
        );
    }
    cluster.assert_idle();
}

#[test]
#[ignore = "it needs MPICH's compiler, mpicc.mpich"]
fn an_mpich_program_sums_over_four_nodes() {
    let cluster = Cluster::start(&[]);
    cluster.sh("mpicc.mpich -o sum $REPO/tests/clients/all_reduce.c").ok();
    // All nodes are on one machine, so the ranks can use shared memory, and nothing listens on the machine's
    // network.
    let run = |options| cluster.sh(&format!("UCX_TLS=self,sm berth run {options}"));
    assert_eq!(run("-N4 -n6 ./sum").ok(), "21\n".repeat(6));
    assert_eq!(run("-i -N4 ./sum").ok(), "10\n".repeat(4));
    assert!(run("-N4 ./sum leave").err.contains("MPI rank 3 ended without MPI_Finalize"));
}

#[test]
fn a_rank_that_dies_before_it_begins_does_not_leave_the_others_waiting() {
    let cluster = Cluster::start(&[]);
    cluster.write("ring", format!("[ $PMI_RANK != 1 ] || exit 3\n{RING}"));
    for options in ["-N1 -n2", "-N2", "-i -N1 -n2", "-i -N2"] {
        assert_ne!(cluster.sh(&format!("berth run {options} bash ring")).code, 0, "{options}");
    }
    cluster.assert_idle();
}
