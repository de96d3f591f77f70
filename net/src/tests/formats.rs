//! Checks that the encoding of every call that this crate declares, and of its other encoded types, still
//! matches what each release recorded in `tests/data/formats`.

use berth_sched::job::Uid;

use crate::{Call, CertIdentity, Certificate, Invitation, Key, OnBehalf, Role, RpcError, Uids};

/// The types of a call and of its reply. `berth_formats` cannot take a `Call` itself, because it links
/// another build of this crate, whose trait is a different one.
fn call<C: Call>() -> [berth_formats::Root; 2] {
    berth_formats::Root::call::<C, C::Reply>(C::METHOD)
}

#[test]
fn formats_match_the_recordings() {
    use berth_formats::Root;

    use crate::api::{
        accounting, agents, allocations, bridge, cluster, control, events, jobs, joining, measurements,
        overview, queues, resources, servers, steps, tokens,
    };

    let calls = [
        call::<allocations::ListAllocations>(),
        call::<accounting::ListAccounts>(),
        call::<accounting::ListQos>(),
        call::<accounting::ListDelays>(),
        call::<accounting::SumUse>(),
        call::<accounting::ListAdminActions>(),
        call::<accounting::FetchRecords>(),
        call::<accounting::ShowSite>(),
        call::<agents::ReportHealth>(),
        call::<allocations::Match>(),
        call::<allocations::Release>(),
        call::<allocations::ShowAllocation>(),
        call::<agents::AskWitness>(),
        call::<servers::Audit>(),
        call::<agents::IsAgent>(),
        call::<jobs::KeepAlive>(),
        call::<agents::ShowWitness>(),
        call::<control::Control>(),
        call::<resources::Draw>(),
        call::<jobs::DryRun>(),
        call::<agents::Hello>(),
        call::<agents::Inspect>(),
        call::<queues::ListUsage>(),
        call::<resources::ListForeign>(),
        call::<jobs::ListJobs>(),
        call::<resources::ListNodes>(),
        call::<resources::ListQuarantine>(),
        call::<resources::ListVolumes>(),
        call::<queues::ListQueues>(),
        call::<queues::ListReservations>(),
        call::<resources::ListResources>(),
        call::<steps::JoinBarrier>(),
        call::<agents::WakeAgent>(),
        call::<servers::Probe>(),
        call::<steps::ReadOutput>(),
        call::<servers::ShowProcessStats>(),
        call::<measurements::ShowMeasurements>(),
        call::<agents::StandBy>(),
        call::<jobs::ShowGrant>(),
        call::<jobs::ShowJob>(),
        call::<queues::ShowSettings>(),
        call::<steps::StepCall>(),
        call::<jobs::Submit>(),
        call::<servers::CountJobs>(),
        call::<agents::SendReport>(),
        call::<agents::Watch>(),
        call::<jobs::Why>(),
        call::<bridge::BridgeSync>(),
        call::<events::ListEvents>(),
        call::<cluster::Backup>(),
        call::<cluster::StepDown>(),
        call::<cluster::Upgrade>(),
        call::<cluster::WhoLeads>(),
        call::<joining::ReportHardware>(),
        call::<joining::RemoveMember>(),
        call::<joining::Invite>(),
        call::<joining::IssueAdmin>(),
        call::<joining::Join>(),
        call::<joining::ReplaceAuthority>(),
        call::<joining::RetireAuthorities>(),
        call::<joining::GetAuthority>(),
        call::<joining::ShowIssuer>(),
        call::<joining::Renew>(),
        call::<joining::AddServer>(),
        call::<joining::ShowRoster>(),
        call::<overview::ShowOverview>(),
        call::<tokens::CheckApiToken>(),
        call::<tokens::CreateApiToken>(),
        call::<tokens::ListApiTokens>(),
        call::<tokens::RenewApiToken>(),
        call::<tokens::RevokeApiToken>(),
        call::<OnBehalf<jobs::Why>>(),
    ];
    let others = [
        Root::of::<Result<(), RpcError>>("failed reply"),
        Root::of::<crate::client::Target>("relay header"),
        Root::of::<(Key, Certificate, Certificate, Vec<(u64, String)>)>("join token"),
    ];
    berth_formats::check("net", calls.into_iter().flatten().chain(others));
}

#[test]
fn the_prefix_of_a_users_call_never_changes() {
    assert_eq!(
        crate::transport::wrap_for_user(Uid(1000), b"call").unwrap(),
        b"\x01\x08for-user\xfb\xe8\x03call"
    );
}

#[test]
fn the_uri_in_a_certificate_never_changes() {
    let uris = [
        (Role::Server(2), "berth:server/7/9/1-5/2"),
        (Role::Agent("a".into()), "berth:agent/7/9/1-5/a"),
        (Role::Login("a".into()), "berth:login/7/9/1-5/a"),
        (Role::Simulator, "berth:simulator/7/9/1-5/"),
        (Role::Admin, "berth:admin/7/9/1-5/"),
        (Role::Invited(Invitation::Server), "berth:new-server/7/9/1-5/"),
        (Role::Invited(Invitation::Agent("a[0-1]".into())), "berth:new-agent/7/9/1-5/a[0-1]"),
        (Role::Invited(Invitation::Login("a".into())), "berth:new-login/7/9/1-5/a"),
    ];
    for (role, uri) in uris {
        let identity = CertIdentity {
            role,
            uids: "1-5".parse::<Uids>().unwrap(),
            epoch: 7,
            expires: Some(9),
            label: String::new(),
        };
        assert_eq!(identity.uri(), uri);
        assert_eq!(CertIdentity::from_uri(uri), Some(identity));
    }
}
