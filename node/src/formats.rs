//! Tests that the types which agents and supervisors store and send, and the server's `ShowCheckpoint` call,
//! still encode as each release recorded them in `tests/data/formats`.

use berth_agent::supervisor::wire::{Control, FirstMessage, Ready, Status};
use berth_formats::Root;
use berth_net::api::steps::StepReply;
use berth_net::{Call, RpcError};
use berth_server::ShowCheckpoint;

#[test]
fn formats_match_the_recordings() {
    let roots = [
        Root::stored::<berth_agent::daemon::Record>("attempt record"),
        Root::stored::<Status>("supervisor status"),
        Root::of::<Ready>("supervisor greeting"),
        Root::of::<FirstMessage>("supervisor opening"),
        Root::of::<Control>("supervisor control"),
        Root::of::<Option<Result<StepReply, RpcError>>>("supervisor reply"),
    ];
    let call = Root::call::<ShowCheckpoint, <ShowCheckpoint as Call>::Reply>(ShowCheckpoint::METHOD);
    berth_formats::check("node", roots.into_iter().chain(call));
}
