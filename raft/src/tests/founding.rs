//! Tests of a new cluster's first election.

use openraft::raft::AppendEntriesRequest;

use super::cluster::TestCluster;
use crate::messages::{Append, Appended};
use crate::{LogId, ModelDisk, Vote};

#[tokio::test(start_paused = true)]
async fn founders_elect_another_leader_if_the_first_dies_before_it_has_sent_an_entry() {
    let cluster = TestCluster::new(3);
    for id in [1, 2] {
        let founder = cluster.start_on(id, &ModelDisk::default()).await;
        let request = AppendEntriesRequest {
            vote: Vote::new_committed(2, 3),
            prev_log_id: Some(LogId::new(*Vote::new(0, 3).leader_id(), 0)),
            entries: Vec::new(),
            leader_commit: None,
        };
        assert!(matches!(founder.append(Append(request)).await, Ok(Appended::Conflict)));
    }
    assert_ne!(cluster.leader().await, 3);
}
