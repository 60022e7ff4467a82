//! What keeps a guest in, tried against files and processes of the test's own.

mod liar;
mod namespace;
mod outside;

use self::liar::*;
use self::namespace::*;
use self::outside::*;
use crate::harness::*;

cases! {
    [VM, Modes::of(&[Mode::UserVm])] every_thread_of_qemu_and_the_file_server_is_confined;
    [NAMESPACE, Modes::of(&[Mode::UserNamespace, Mode::LoneNamespace])]
        the_hosts_files_are_out_of_reach,
        the_hosts_processes_and_ports_are_out_of_reach,
        devices_and_kernel_settings_are_out_of_reach,
        the_agent_and_its_channel_are_out_of_reach,
        another_sandbox_is_out_of_reach;
    [NAMESPACE] the_kernels_riskiest_calls_are_refused;
    [BACKENDS_AS_ROOT] an_agent_that_lies_harms_only_its_own_sandbox;
    [VM_AS_ROOT] long_captures_end_their_guest_after_an_hour;
}
