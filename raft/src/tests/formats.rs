//! Checks that the encoding of what a server stores, and of the calls between servers, still matches what
//! each release recorded in `tests/data/formats`.

use berth_formats::Root;
use berth_net::Call;
use berth_sched::ledger::Record;

use crate::incarnation::Stamped;
use crate::messages::{Append, Chunk, GetMemberStatus, RequestVote, Transfer};
use crate::repair::{BeginCopy, FetchCopy, ShowVote};
use crate::stored::{Payload, Position, StoredVote};

fn call<C: Call>() -> [Root; 2] {
    Root::call::<C, C::Reply>(C::METHOD)
}

#[test]
fn formats_match_the_recordings() {
    let stored = [
        Root::stored::<(Position, Payload<'static>)>("log entry"),
        Root::stored::<StoredVote>("vote"),
        Root::stored::<Position>("purge mark"),
        Root::stored::<crate::disk::Head>("log head"),
        Root::stored::<crate::snapshot::Header>("snapshot header"),
        Root::stored::<Record>("snapshot record"),
    ];
    let calls = [
        call::<Stamped<Append>>(),
        call::<Stamped<RequestVote>>(),
        call::<Stamped<Chunk>>(),
        call::<Stamped<GetMemberStatus>>(),
        call::<Stamped<Transfer>>(),
        call::<BeginCopy>(),
        call::<FetchCopy>(),
        call::<ShowVote>(),
    ];
    berth_formats::check("raft", stored.into_iter().chain(calls.into_iter().flatten()));
}
