//! Who may use a file: its owner, its mode and its access control list, as acl(5) has them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::fs::XattrFlags;
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Read, write and search, as in one digit of a mode.
type Rights = u16;
const READ: Rights = 4;
const WRITE: Rights = 2;
const SEARCH: Rights = 1;

const ROOT: u32 = 0;
/// No user or group has this id. It stands for every user whom no list names.
const NO_ID: u32 = u32::MAX;
/// Every combination of the groups is tried, so there must be few.
const MOST_GROUPS: usize = 10;

// The extended attribute, as in the kernel's `posix_acl_xattr.h`: a version, then sorted entries.
const ATTRIBUTE: &str = "system.posix_acl_access";
const LONGEST_ATTRIBUTE: usize = 64 << 10;
const VERSION: u32 = 2;
const OWNER: u16 = 0x01;
const NAMED_USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    tag: u16,
    rights: Rights,
    id: u32,
}

/// The effective rights to one file: the mask is already applied.
#[derive(Clone, Default, Debug)]
pub struct Acl {
    uid: u32,
    gid: u32,
    owner: Rights,
    group: Rights,
    others: Rights,
    named_users: BTreeMap<u32, Rights>,
    named_groups: BTreeMap<u32, Rights>,
    /// A sticky directory that all may write, such as `/tmp`: its rights say nothing about one file.
    is_public: bool,
}

impl Acl {
    pub fn of_path(path: &Path) -> io::Result<Self> {
        Self::read(&path.metadata()?, |bytes| rustix::fs::getxattr(path, ATTRIBUTE, spare_capacity(bytes)))
    }

    pub fn of_file(file: &File) -> io::Result<Self> {
        Self::read(&file.metadata()?, |bytes| rustix::fs::fgetxattr(file, ATTRIBUTE, spare_capacity(bytes)))
    }

    fn read(metadata: &Metadata, get: impl Fn(&mut Vec<u8>) -> Result<usize, Errno>) -> io::Result<Self> {
        let digit = |shift: u32| (metadata.mode() >> shift & 7) as Rights;
        let mut acl = Self {
            uid: metadata.uid(),
            gid: metadata.gid(),
            owner: digit(6),
            group: digit(3),
            others: digit(0),
            is_public: metadata.mode() & libc::S_ISVTX != 0 && digit(0) & WRITE != 0,
            ..Self::default()
        };
        let mut bytes = Vec::with_capacity(LONGEST_ATTRIBUTE);
        match get(&mut bytes) {
            Ok(_) | Err(Errno::NODATA | Errno::OPNOTSUPP | Errno::NOSYS) => {}
            Err(error) => return Err(error.into()),
        }
        // With a list, the mode's middle digit is the mask.
        let mask = acl.group;
        if mask == 0 {
            // The kernel then skips the list.
            return Ok(acl);
        }
        let entries = bytes.get(size_of_val(&VERSION)..).unwrap_or_default().chunks(size_of::<Entry>());
        for Entry { tag, rights, id } in entries.filter_map(|entry| Entry::read_from_bytes(entry).ok()) {
            match tag {
                OWNING_GROUP => acl.group = rights & mask,
                NAMED_USER => _ = acl.named_users.insert(id, rights & mask),
                NAMED_GROUP => _ = acl.named_groups.insert(id, rights & mask),
                _ => {}
            }
        }
        Ok(acl)
    }

    fn groups(&self) -> impl Iterator<Item = (u32, Rights)> {
        self.named_groups.iter().map(|(&gid, &rights)| (gid, rights)).chain([(self.gid, self.group)])
    }

    /// The access check of acl(5), for the user `uid` in the groups `gids`.
    fn grants(&self, uid: u32, gids: &[u32], wanted: Rights) -> bool {
        let suffices = |rights: Rights| rights & wanted == wanted;
        if uid == self.uid {
            return suffices(self.owner);
        }
        if let Some(&rights) = self.named_users.get(&uid) {
            return suffices(rights);
        }
        let mut matching = self.groups().filter(|(gid, _)| gids.contains(gid)).peekable();
        if matching.peek().is_some() {
            matching.any(|(_, rights)| suffices(rights))
        } else {
            suffices(self.others)
        }
    }

    fn set_mode_of(&self, file: &File) -> io::Result<()> {
        file.set_permissions(Permissions::from_mode((self.owner << 6 | self.group << 3 | self.others).into()))
    }

    fn set_on(&self, file: &File) -> io::Result<()> {
        if self.named_users.is_empty() && self.named_groups.is_empty() {
            return self.set_mode_of(file);
        }
        let unnamed = |tag, rights| Entry { tag, rights, id: NO_ID };
        let mask = self.named_users.values().chain(self.named_groups.values()).fold(self.group, |a, b| a | b);
        let mut entries = vec![unnamed(OWNER, self.owner)];
        entries.extend(self.named_users.iter().map(|(&id, &rights)| Entry { tag: NAMED_USER, rights, id }));
        entries.push(unnamed(OWNING_GROUP, self.group));
        entries.extend(self.named_groups.iter().map(|(&id, &rights)| Entry { tag: NAMED_GROUP, rights, id }));
        // The kernel skips a list whose mask is empty, and those whom it denies would count as others.
        entries.extend([unnamed(MASK, if mask == 0 { READ } else { mask }), unnamed(OTHERS, self.others)]);
        let bytes = [VERSION.as_bytes(), entries.as_bytes()].concat();
        Ok(rustix::fs::fsetxattr(file, ATTRIBUTE, &bytes, XattrFlags::empty())?)
    }

    /// Gives a new `file` in this directory the directory's owner and rights. With `writers_only`,
    /// whoever may only read gets nothing.
    pub fn pass_on_to(&self, file: &File, writers_only: bool) -> io::Result<()> {
        if self.is_public {
            return Ok(());
        }
        give_away(file, self.uid, self.gid);
        let for_file = |rights: Rights| match (writers_only, rights & WRITE != 0) {
            (false, _) => rights & !SEARCH,
            (true, may_write) => all_or_none(may_write),
        };
        // It starts with the entries of the directory's default list, if there is one.
        let mut acl = Self { owner: READ | WRITE, others: for_file(self.others), ..Self::of_file(file)? };
        acl.named_users.extend(self.named_users.iter().map(|(&uid, &rights)| (uid, for_file(rights))));
        acl.named_groups.extend(self.named_groups.iter().map(|(&gid, &rights)| (gid, for_file(rights))));
        if acl.uid != self.uid && self.uid != ROOT {
            acl.named_users.insert(self.uid, READ | WRITE);
        }
        // A group that is not the directory's gets no more than everyone does.
        acl.group = for_file(if acl.gid == self.gid { self.group } else { self.others });
        if acl.gid != self.gid && self.group != self.others {
            acl.named_groups.insert(self.gid, for_file(self.group));
        }
        // Some filesystems have no lists, and some no modes. The file is then as its mount makes it.
        let is_unsupported = |error: &io::Error| {
            matches!(
                Errno::from_io_error(error),
                Some(Errno::OPNOTSUPP | Errno::NOSYS | Errno::PERM | Errno::INVAL | Errno::ACCESS)
            )
        };
        acl.set_on(file)
            .or_else(|error| if is_unsupported(&error) { acl.set_mode_of(file) } else { Err(error) })
            .or_else(|error| if is_unsupported(&error) { Ok(()) } else { Err(error) })
    }
}

/// Opens `file`, which is ours alone and lies outside `directory`, to exactly those who can reach
/// that directory and write it. False if no list can say that, as when it takes two groups at once.
pub fn open_to_writers_of(directory: &Path, file: &File) -> io::Result<bool> {
    let path = directory.ancestors().map(Acl::of_path).collect::<io::Result<Vec<_>>>()?;
    let Some(writers) = Writers::new(&path) else { return Ok(false) };
    if path[0].is_public {
        return Ok(true);
    }
    let creator = file.metadata()?;
    let preferred_users = [path[0].uid].into_iter().chain(writers.uids.iter().copied());
    let owner =
        preferred_users.filter(|&uid| uid != NO_ID).find(|&uid| writers.verdict_on(uid) == Some(true));
    let preferred_groups = [path[0].gid].into_iter().chain(writers.gids.iter().copied());
    let group = preferred_groups.into_iter().find(|&gid| writers.admit(NO_ID, &[gid]));
    give_away(file, owner.unwrap_or(creator.uid()), group.unwrap_or(path[0].gid));
    let owned = file.metadata()?;
    Ok(writers.as_list(owned.uid(), owned.gid()).is_some_and(|acl| acl.set_on(file).is_ok()))
}

/// Only root may give a file away, and only a member may give it to a group; callers look at the result.
fn give_away(file: &File, uid: u32, gid: u32) {
    let _ = fchown(file, Some(uid), Some(gid)).or_else(|_| fchown(file, None, Some(gid)));
}

fn all_or_none(is_admitted: bool) -> Rights {
    if is_admitted { READ | WRITE } else { 0 }
}

/// Those who can reach a directory and write it.
struct Writers<'p> {
    /// The directory, then each of its parents.
    path: &'p [Acl],
    /// Everyone whom those name. Any other user or group is treated alike.
    uids: BTreeSet<u32>,
    gids: BTreeSet<u32>,
}

impl<'p> Writers<'p> {
    fn new(path: &'p [Acl]) -> Option<Self> {
        let uids = path.iter().flat_map(|acl| acl.named_users.keys().copied().chain([acl.uid]));
        let gids: BTreeSet<_> = path.iter().flat_map(Acl::groups).map(|(gid, _)| gid).collect();
        let uids = uids.filter(|&uid| uid != ROOT).chain([NO_ID]).collect();
        (gids.len() <= MOST_GROUPS).then_some(Self { path, uids, gids })
    }

    fn admit(&self, uid: u32, gids: &[u32]) -> bool {
        uid == ROOT
            || self.path[0].grants(uid, gids, WRITE | SEARCH)
                && self.path[1..].iter().all(|parent| parent.grants(uid, gids, SEARCH))
    }

    /// Whether the user `uid` is one. `None` if that depends on the user's groups.
    fn verdict_on(&self, uid: u32) -> Option<bool> {
        let alone = self.admit(uid, &[]);
        combinations(&self.gids).all(|gids| self.admit(uid, &gids) == alone).then_some(alone)
    }

    /// The list, for a file of this owner and group, that admits the same users and the owner.
    fn as_list(&self, uid: u32, gid: u32) -> Option<Acl> {
        let rights_of = |gids: &[u32]| all_or_none(self.admit(NO_ID, gids));
        let (owner, group, others) = (READ | WRITE, rights_of(&[gid]), rights_of(&[]));
        let mut acl = Acl { uid, gid, owner, group, others, ..Acl::default() };
        let other_groups = self.gids.iter().filter(|&&other| other != gid);
        acl.named_groups = other_groups
            .map(|&gid| (gid, rights_of(&[gid])))
            .filter(|&(_, rights)| rights != others)
            .collect();

        let all_groups = self.gids.iter().copied().chain([gid]).collect();
        for &user in self.uids.iter().filter(|&&user| user != uid) {
            let agrees = |gids: Vec<u32>| acl.grants(user, &gids, WRITE) == self.admit(user, &gids);
            if !combinations(&all_groups).all(agrees) {
                let is_admitted = self.verdict_on(user).filter(|_| user != NO_ID)?;
                acl.named_users.insert(user, all_or_none(is_admitted));
            }
        }
        Some(acl)
    }
}

/// Every subset of `gids`.
fn combinations(gids: &BTreeSet<u32>) -> impl Iterator<Item = Vec<u32>> {
    (0..1usize << gids.len()).map(move |chosen| {
        gids.iter().enumerate().filter(|(index, _)| chosen >> index & 1 == 1).map(|(_, &gid)| gid).collect()
    })
}
