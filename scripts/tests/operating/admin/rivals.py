# SPDX-License-Identifier: GPL-2.0
"""Other modules, and settings of kmod, that decide what loads."""

import shutil
from pathlib import Path

from support.tap import expect, succeeds

from .system import (
    CHOSEN,
    LIBRARY,
    NAMES,
    OTHER,
    RUNNING,
    TOOL,
    bound,
    copy,
    depmod,
    expect_bound,
    fails,
    library,
    next_load,
    original,
    refuses,
    says,
    scenario,
    status,
    stock,
    write,
)


def configure_depmod(text):
    write("/etc/depmod.d/site.conf", f"{text}\n")
    depmod()


def names_the_other_consumer(directory, setting):
    theirs = write(RUNNING / directory / "nvmet-rdma.ko", stock("nvmet-rdma"))
    configure_depmod(setting)
    refuses(theirs, "bind", "nvmet-rdma")
    expect(status("nvmet-rdma"), {"next_load": "ib_core", "now": None})
    says(theirs, "bind")
    expect((next_load("nvmet-rdma"), bound()), (theirs, {"nvme-rdma"}))


def names_the_preferred_original(setting):
    configure_depmod(setting)
    refuses(original("nvmet-rdma"), "bind", "nvmet-rdma")


def tells_of_a_later_setting():
    succeeds(TOOL, "bind")
    configure_depmod("search built-in updates")
    expect(status("nvmet-rdma")["next_load"], "ib_core")
    says(original("nvmet-rdma"), "refresh")
    assert not copy("nvmet-rdma").parent.exists()


def tells_of_an_install_rule():
    succeeds(TOOL, "bind")
    write("/etc/modprobe.d/site.conf", "install nvmet-rdma /bin/false\n")
    fails("/bin/false", "status")


def lets_go_for_a_vendor(directory, setting, command):
    succeeds(TOOL, "bind")
    theirs = write(RUNNING / directory / "ib_core.ko", stock("ib_core"))
    configure_depmod(setting)
    earlier = status("nvmet-rdma")
    (fails if command == "bind" else says)(theirs, command)
    expect((bound(RUNNING), bound(OTHER)), (set(), {*NAMES}))
    assert str(theirs) in earlier["problem"]
    says(theirs, "status")
    theirs.unlink()
    succeeds(TOOL, "refresh")
    expect_bound(*NAMES)


def binds_beside_a_vendors_kernel():
    theirs = write(OTHER / "updates/ofed/ib_core.ko", stock("ib_core"))
    says(theirs, "bind")
    expect((bound(RUNNING), bound(OTHER)), ({*NAMES}, set()))


def gives_way_to_a_vendors_consumer():
    succeeds(TOOL, "bind")
    # DKMS moves the kernel's own away.
    theirs = write(RUNNING / "updates/dkms/nvmet-rdma.ko", stock("nvmet-rdma"))
    original("nvmet-rdma").unlink()
    says(theirs, "refresh")
    expect((next_load("nvmet-rdma"), status("nvmet-rdma")["next_load"]), (theirs, "ib_core"))


def leaves_other_ties_alone():
    """Of two modules of equal rank, depmod takes the one that it comes to first."""
    for directory in ("extra", "misc", "updates/a", "updates/b"):
        name = "one" if "/" in directory else "two"
        write(RUNNING / directory / f"{name}.ko", stock("configfs"))
    depmod()
    winners = [next_load("one"), next_load("two")]
    succeeds(TOOL, "bind")
    expect([next_load("one"), next_load("two")], winners)


def lets_go_of_a_damaged_library():
    succeeds(TOOL, "bind")
    write(RUNNING / LIBRARY, "")
    expect(status("nvmet-rdma")["next_load"], "broken")
    says(RUNNING / LIBRARY, "refresh")
    expect(bound(), set())


def refuses_an_older_library():
    write(OTHER / LIBRARY, library().replace(b"rs_rdma_create_qp\0", b"rs_rdma_create_xx\0"))
    refuses("rs_rdma_create_qp", "bind", "nvmet-rdma")


def refuses_an_older_library_in_memory():
    def load(*symbols):
        write("/proc/kallsyms", "".join(f"0000 T {name}\t[rdma_rw_rs]\n" for name in symbols))

    exports = succeeds("nm", "--just-symbols", "--defined-only", RUNNING / LIBRARY).split()
    older = set(exports) - {"rs_rdma_create_qp"}
    Path("/sys/module/rdma_rw_rs").mkdir(parents=True)
    load(*older)
    refuses("rs_rdma_create_qp", "bind", "nvmet-rdma")
    load(*exports)
    succeeds(TOOL, "bind", "nvmet-rdma")
    load(*older)
    assert "rs_rdma_create_qp" in status("nvmet-rdma")["problem"]

    def commands():
        return succeeds("/usr/sbin/modprobe", "--show-depends", "nvmet-rdma")

    succeeds(TOOL, "refresh")
    assert f"|| /sbin/insmod {original('nvmet-rdma')}" in commands()
    state = status("nvmet-rdma")
    assert state["next_load"] == "ib_core" and "rs_rdma_create_qp" in state["problem"], state
    load(*exports)
    expect(status("nvmet-rdma"), {"next_load": "rdma_rw_rs", "now": None})
    succeeds(TOOL, "refresh")
    assert "install" not in commands()


def follows_a_stored_choice():
    write(CHOSEN / "nvmet-rdma", "")
    write(CHOSEN / "ib_srpt", "")
    write(CHOSEN / "notes", "mine")
    assert "refresh" in status("nvmet-rdma")["problem"]
    succeeds(TOOL, "refresh")
    expect_bound("nvmet-rdma")
    succeeds(TOOL, "bind", "nvme-rdma")
    succeeds(TOOL, "refresh", "--none")
    expect_bound()
    stored = {path.name: path.read_text() for path in CHOSEN.iterdir()}
    expect(stored, {"nvmet-rdma": "", "nvme-rdma": "", "ib_srpt": "", "notes": "mine"})


def replaces_an_earlier_releases_copy():
    """That release bound fewer calls."""
    succeeds(TOOL, "bind", "nvmet-rdma")
    path = copy("nvmet-rdma")
    succeeds("objcopy", "--redefine-sym=rs_rdma_create_qp=rdma_create_qp", path)
    assert "rs_rdma_create_qp" not in succeeds("nm", path)
    succeeds(TOOL, "refresh")
    expect_bound("nvmet-rdma")
    expect([each.name for each in CHOSEN.iterdir()], ["nvmet-rdma"])


def passes_over_what_is_no_kernel():
    backup, alias, gone = (RUNNING.with_name(name) for name in ("backup", "98.0", "97.0"))
    shutil.copytree(RUNNING, backup, symlinks=True)
    alias.symlink_to(OTHER)
    write(copy("nvmet-rdma", gone), "")
    try:
        for command, names in (("bind", NAMES), ("unbind", ())):
            succeeds(TOOL, command)
            expect_bound(*names)
        expect(list(gone.iterdir()), [])
    finally:
        alias.unlink()
        shutil.rmtree(backup)
        shutil.rmtree(gone)


def checks():
    site = ("site", "search site updates built-in")
    outside = "/usr/local/modules"
    external = (outside, f"external {RUNNING.name} {outside}\nsearch external updates")
    for place in (site, external):
        scenario(f"bind names a consumer in {place[0]}", names_the_other_consumer, *place)
    for setting in ("search built-in updates", "override nvmet-rdma * kernel/drivers/nvme/target"):
        scenario(f"bind is refused under `{setting}`", names_the_preferred_original, setting)
    scenario("status and refresh follow a later depmod.d", tells_of_a_later_setting)
    scenario("status names an install rule", tells_of_an_install_rule)
    updates = ("updates/ofed", "")
    for *place, command in ((*updates, "refresh"), (*updates, "bind"), (*external, "refresh")):
        title = f"{command} lets go for a vendor's ib_core in {place[0]}"
        scenario(title, lets_go_for_a_vendor, *place, command)
    scenario("a vendor's ib_core in another kernel", binds_beside_a_vendors_kernel)
    scenario("a vendor's consumer takes the copy's place", gives_way_to_a_vendors_consumer)
    scenario("other modules of equal rank keep their order", leaves_other_ties_alone)
    scenario("refresh lets go of a damaged library", lets_go_of_a_damaged_library)
    scenario("a library that lacks an export", refuses_an_older_library)
    scenario("a library in memory that lacks an export", refuses_an_older_library_in_memory)
    scenario("a stored choice is followed, and stays as it was", follows_a_stored_choice)
    scenario("refresh replaces an earlier release's copy", replaces_an_earlier_releases_copy)
    scenario("a backup, a link and a removed kernel", passes_over_what_is_no_kernel)
