//! What agents and supervisors store and say, against the recordings of each release.

use berth_formats::Root;
use berth_net::api::StepNews;
use berth_net::{Call, Fault};

use crate::server::ShowCheckpoint;
use crate::supervisor::wire::{Control, Opening, Ready, Status};

#[test]
fn formats_match_the_recordings() {
    let roots = [
        Root::stored::<crate::agent::Record>("attempt record"),
        Root::stored::<Status>("supervisor status"),
        Root::of::<Ready>("supervisor greeting"),
        Root::of::<Opening>("supervisor opening"),
        Root::of::<Control>("supervisor control"),
        Root::of::<Option<Result<StepNews, Fault>>>("supervisor reply"),
    ];
    let call = Root::call::<ShowCheckpoint, <ShowCheckpoint as Call>::Reply>(ShowCheckpoint::METHOD);
    berth_formats::check("node", roots.into_iter().chain(call));
}
