//! The operating system's primitives: descriptors, permissions, mappings, locks, futexes and threads.
#![allow(unsafe_code)]

pub mod acl;
pub mod blocking;
pub mod cgroup;
pub mod descriptor;
pub mod directory;
pub mod election;
pub mod files;
pub mod fork;
#[cfg(feature = "async")]
pub mod helpers;
pub mod kept_open;
#[cfg(feature = "internal-testing")]
pub mod kill;
pub mod lock;
pub mod machine;
pub mod map;
#[cfg(feature = "async")]
pub mod oneshot;
#[cfg_attr(all(test, models), path = "../models/sync.rs")]
pub mod sync;
pub mod thread;
#[cfg(feature = "async")]
pub mod waitv;
pub mod worker;

/// A number that no other call, in any process, is likely to give.
pub fn random() -> u64 {
    getrandom::u64().expect("the kernel gives random numbers")
}

/// Whether this process may become another user, who cannot open the files that it can now.
pub fn may_drop_privileges() -> bool {
    rustix::process::geteuid().is_root()
}

/// Marks a step of a protocol at which tests stop or kill the process. Other builds drop it.
macro_rules! kill_point {
    ($name:literal) => {
        #[cfg(feature = "internal-testing")]
        $crate::os::kill::reach($name);
    };
}
pub(crate) use kill_point;
