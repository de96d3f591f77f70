//! Forbids a version 2 cgroup to open certain devices, such as other jobs' GPUs.
//!
//! Version 2 has no control file for this. The kernel instead asks a BPF program about each access, so this
//! file assembles such a program and attaches it to the cgroup.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{major, minor};

// Commands and constants of the `bpf` system call, from `linux/bpf.h`.
const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const CGROUP_DEVICE: u32 = 6;
/// `BPF_F_ALLOW_MULTI`: the programs of parent cgroups, such as systemd's, still run and may deny access too.
const ALLOW_MULTI: u32 = 2;
const CHARACTER_DEVICE: u32 = 2;

// The BPF opcodes that the program uses.
const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const SET: u8 = 0xb7;
const EXIT: u8 = 0x95;

/// One BPF instruction: its opcode, its two register numbers, an offset and an immediate operand.
#[repr(C)]
struct Instruction(u8, u8, i16, u32);

/// The leading fields of the kernel's `bpf_attr` for loading a program.
#[repr(C)]
struct LoadAttributes {
    kind: u32,
    count: u32,
    instructions: u64,
    licence: u64,
}

fn instruction(operation: u8, to: u8, from: u8, offset: i16, operand: u32) -> Instruction {
    let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
    Instruction(operation, registers, offset, operand)
}

/// Assembles a program that returns 0 (deny) for these character devices, and 1 (allow) for any other device.
///
/// The kernel calls it with register 1 pointing to three 32-bit words: the type of access and device, the
/// major number and the minor number.
fn program(denied: &[u64]) -> Vec<Instruction> {
    let exit_with = |allow| [instruction(SET, 0, 0, 0, allow), instruction(EXIT, 0, 0, 0, 0)];
    let mut program = Vec::new();
    // Load the three words into registers 2 to 4. The device type is the low half of the first word.
    for word in 0..3 {
        program.push(instruction(LOAD_WORD, 2 + word, 1, 4 * i16::from(word), 0));
    }
    program.push(instruction(AND, 2, 0, 0, 0xffff));
    for &device in denied {
        // Each comparison that fails jumps to the comparisons for the next device.
        let comparisons = [(2, 4, CHARACTER_DEVICE), (3, 3, major(device)), (4, 2, minor(device))];
        for (register, skip, value) in comparisons {
            program.push(instruction(SKIP_UNLESS_EQUAL, register, 0, skip, value));
        }
        program.extend(exit_with(0));
    }
    program.extend(exit_with(1));
    program
}

/// Attaches a program to the directory `cgroup` that denies the character devices with these numbers.
#[expect(unsafe_code, reason = "no maintained crate makes this system call without a BPF toolchain")]
pub(super) fn deny_devices(cgroup: &Path, denied: &[u64]) -> io::Result<()> {
    let checked =
        |result: libc::c_long| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) };
    let program = program(denied);
    let cgroup = File::open(cgroup)?;
    let load = LoadAttributes {
        kind: PROG_TYPE_CGROUP_DEVICE,
        count: program.len() as u32,
        instructions: program.as_ptr() as u64,
        licence: c"MIT".as_ptr() as u64,
    };
    // SAFETY: the kernel only reads `load` and what it points to, which outlive the call. The descriptor is
    // new.
    let loaded = unsafe {
        OwnedFd::from_raw_fd(checked(libc::syscall(
            libc::SYS_bpf,
            PROG_LOAD,
            &raw const load,
            size_of::<LoadAttributes>(),
        ))?)
    };
    let attach = [cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32, CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: the kernel only reads these four words.
    checked(unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, attach.as_ptr(), size_of_val(&attach)) })
        .map(drop)
}
