//! Users and their groups, from the system's user database (see nsswitch.conf(5)).

use std::fmt;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use uzers::os::unix::GroupExt;

/// A user of this host. `name` and `gid` are `None` if `uid` is not in the user database.
pub struct SystemUser {
    pub uid: u32,
    pub name: Option<String>,
    gid: Option<u32>,
}

impl SystemUser {
    pub fn from_uid(uid: u32) -> SystemUser {
        let user = uzers::get_user_by_uid(uid);
        SystemUser {
            uid,
            name: user
                .as_ref()
                .map(|user| user.name().to_string_lossy().into()),
            gid: user.map(|user| user.primary_group_id()),
        }
    }

    /// Returns the effective user of this process.
    pub fn get_current_user() -> SystemUser {
        SystemUser::from_uid(rustix::process::geteuid().as_raw())
    }

    /// Returns whether the mode of `directory` grants this user search (execute) permission.
    pub fn can_traverse(&self, directory: &Metadata) -> bool {
        let has_mode_bit = |bit| directory.mode() & bit != 0;
        if self.uid == 0 {
            true
        } else if self.uid == directory.uid() {
            has_mode_bit(0o100)
        } else if has_mode_bit(0o010) != has_mode_bit(0o001) && self.is_in_group(directory.gid()) {
            has_mode_bit(0o010)
        } else {
            has_mode_bit(0o001)
        }
    }

    /// Looks up the members of `gid` only if it is not the user's primary group.
    fn is_in_group(&self, gid: u32) -> bool {
        let is_member = |name: &str| {
            uzers::get_group_by_gid(gid)
                .is_some_and(|group| group.members().iter().any(|member| member == name))
        };
        self.gid == Some(gid) || self.name.as_deref().is_some_and(is_member)
    }
}

impl fmt::Display for SystemUser {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.name {
            Some(name) => f.write_str(name),
            None => write!(f, "uid {}", self.uid),
        }
    }
}
