"""Finding the user that a command runs as, or that a file is to belong to."""

import os
import pwd


class UserAccount:
    """A user of the image."""

    def __init__(self, *, name: str, uid: int, gid: int, home: str) -> None:
        self.name = name
        self.uid = uid
        self.gid = gid
        self.home = home


def find_account(user: str | None) -> UserAccount | None:
    """Look up a user as Docker names one: a name or a number, perhaps with `:group`.

    Returns None if there is no one to become, because that user is root or this process is not.
    """
    name, _, group = (user or "0").partition(":")
    if os.getuid() != 0 or name in ("0", "root"):
        return None
    try:
        entry = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
        account = UserAccount(name=entry.pw_name, uid=entry.pw_uid, gid=entry.pw_gid, home=entry.pw_dir)
    except KeyError:
        if not name.isdecimal():
            raise ValueError(f"the image has no user {name}") from None
        account = UserAccount(name=name, uid=int(name), gid=0, home="/")
    if group.isdecimal():
        account.gid = int(group)
    return account
