//! Keeping a version 2 cgroup from some devices. It has no files for that, only a hook for a BPF program.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{major, minor};

const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const CGROUP_DEVICE: u32 = 6;
/// The programs of cgroups above it, such as systemd's, still have their say.
const ALLOW_MULTI: u32 = 2;
const CHARACTER_DEVICE: u32 = 2;

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const SET: u8 = 0xb7;
const EXIT: u8 = 0x95;

/// Operation, registers, offset and operand.
#[repr(C)]
struct Instruction(u8, u8, i16, u32);

#[repr(C)]
struct Load {
    kind: u32,
    count: u32,
    instructions: u64,
    licence: u64,
}

fn instruction(operation: u8, to: u8, from: u8, offset: i16, operand: u32) -> Instruction {
    let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
    Instruction(operation, registers, offset, operand)
}

/// Register 1 points to three words: the kind of access and device, the major number and the minor.
fn program(barred: &[u64]) -> Vec<Instruction> {
    let verdict = |allow| [instruction(SET, 0, 0, 0, allow), instruction(EXIT, 0, 0, 0, 0)];
    let mut program =
        Vec::from([0, 1, 2].map(|word| instruction(LOAD_WORD, 2 + word, 1, 4 * i16::from(word), 0)));
    program.push(instruction(AND, 2, 0, 0, 0xffff));
    for &device in barred {
        let tests = [(2, 4, CHARACTER_DEVICE), (3, 3, major(device)), (4, 2, minor(device))];
        program.extend(
            tests.map(|(register, skip, value)| instruction(SKIP_UNLESS_EQUAL, register, 0, skip, value)),
        );
        program.extend(verdict(0));
    }
    program.extend(verdict(1));
    program
}

#[expect(unsafe_code, reason = "no maintained crate makes this system call without a BPF toolchain")]
pub(super) fn deny_devices(cgroup: &Path, barred: &[u64]) -> io::Result<()> {
    let checked =
        |result: libc::c_long| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) };
    let program = program(barred);
    let cgroup = File::open(cgroup)?;
    let load = Load {
        kind: PROG_TYPE_CGROUP_DEVICE,
        count: program.len() as u32,
        instructions: program.as_ptr() as u64,
        licence: c"MIT".as_ptr() as u64,
    };
    // SAFETY: the kernel only reads `load` and what it points to, which outlive the call. The descriptor is new.
    let loaded = unsafe {
        OwnedFd::from_raw_fd(checked(libc::syscall(
            libc::SYS_bpf,
            PROG_LOAD,
            &raw const load,
            size_of::<Load>(),
        ))?)
    };
    let attach = [cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32, CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: the kernel only reads these four words.
    checked(unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, attach.as_ptr(), size_of_val(&attach)) })
        .map(drop)
}
