//! The network: real clients in the guest, and real servers in a [`lab::Lab`].

mod inbound;
pub mod lab;
mod rules;
mod transport;

use inbound::*;
use lab::*;
use rules::*;
use transport::*;

use crate::harness::*;

cases! {
    [GUESTS_AS_ROOT, USERS] tcp_and_dns_work_over_ipv4_and_ipv6;
    [BACKENDS_AS_ROOT] udp_refusals_and_resets_are_as_without_a_gateway,
        curl_git_and_apt_work_under_an_allowlist,
        none_is_none,
        by_default_the_internet_is_open_and_the_host_and_its_network_are_not,
        an_allowlist_opens_only_what_it_names,
        an_allowed_address_serves_no_other_name,
        rules_change_live_and_cut_what_they_no_longer_allow,
        egress_nodes_and_undo_say_what_was_reached,
        a_published_port_leads_to_the_guest_until_it_is_taken_away,
        members_of_a_network_reach_each_other_and_nobody_else_does;
    [NAMESPACE_AS_ROOT] a_thousand_connections_at_once_and_ten_thousand_in_a_row_leave_nothing,
        a_slow_reader_on_either_side_holds_up_only_itself,
        limits_on_connections_and_bandwidth_hold,
        pip_and_npm_work_under_an_allowlist,
        a_proxy_carries_all_when_the_host_has_no_dns,
        udp_comes_through_a_port_and_from_a_member;
    [VM_AS_ROOT] a_rollback_resets_old_connections_and_new_ones_work;
    [NAMESPACE] bad_network_options_fail_before_the_start;
}

/// Debian, whose curl and git trust the lab's authority, which is in `/ca.pem`.
fn trusting<'a>(w: &'a World, options: &str) -> Sandbox<'a> {
    let sb = w.create(
        &format!("-w /work -e CURL_CA_BUNDLE=/ca.pem -e GIT_SSL_CAINFO=/ca.pem {options}"),
        w.debian(),
    );
    w.marcot(format!("cp ca.pem {sb}:/ca.pem")).ok();
    sb
}

/// Calls a function of `client.py`.
fn client(sb: &Sandbox, flags: &str, call: &str) -> Cmd {
    sb.argv(flags, ["python3", "-c", include_str!("client.py")]).args(call)
}

/// Runs a script that must fail, and returns what the user sees on stderr.
#[track_caller]
fn refused(sb: &Sandbox, script: &str) -> String {
    let output = sb.exec("", script).run();
    assert!(output.status != 0 && output.status != 125, "`{script}`: {output:?}");
    output.stderr
}

/// Opens a connection that stays open, and echoes.
fn hold(sb: &Sandbox, server: &str) -> Running {
    let mut connection = sb.argv("-i", ["nc", server, "25"]).spawn();
    connection.expect("welcome");
    connection
}

fn egress(sb: &Sandbox, flags: &str) -> Vec<EgressEntry> {
    serde_json::from_value(sb.verb("egress").args(flags).data::<serde_json::Value>()["entries"].take())
        .unwrap()
}

fn traffic(sb: &Sandbox) -> Traffic {
    sb.verb("stats").data::<Usage>().traffic
}
