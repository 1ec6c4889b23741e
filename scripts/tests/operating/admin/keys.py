# SPDX-License-Identifier: GPL-2.0
"""DKMS's keys and settings, and a kernel that wants signatures."""

import os
from pathlib import Path

from support.tap import expect, succeeds

from .system import (
    LIBRARY,
    NAMES,
    OTHER,
    RUNNING,
    TOOL,
    copy,
    expect_bound,
    program,
    refuses,
    says,
    scenario,
    write,
)

SIGN_FILE = os.environ["SIGN_FILE"]
USUAL = "/var/lib/dkms/mok"
SETTINGS = "/etc/dkms/framework.conf.d/site.conf"


def install_headers(digest="sha256"):
    for tree in (RUNNING, OTHER):
        write(tree / "build/.config", f'CONFIG_MODULE_SIG_HASH="{digest}"\n')
        program(tree / "build/scripts/sign-file", f'exec {SIGN_FILE} "$@"')


def make_key(owner, stem=USUAL, protection="-nodes"):
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    request = f"req -config /dev/null -new -x509 -newkey rsa:1024 -outform DER {protection}"
    outputs = ["-keyout", f"{stem}.key", "-out", f"{stem}.pub"]
    succeeds("openssl", *request.split(), "-subj", f"/CN={owner}", *outputs)


def signed(field="signer", tree=RUNNING):
    return succeeds("modinfo", "-F", field, copy("nvmet-rdma", tree)).strip()


def enforce(trusted):
    """As a kernel that has that owner's key, and a library that DKMS has signed."""
    write("/sys/kernel/security/lockdown", "none [integrity] confidentiality\n")
    verdicts = "echo Invalid module format >&2 || echo Key was rejected by service >&2"
    program("insmod", f'grep -q {trusted} "$1" && {verdicts}; exit 1')
    make_key(trusted, "/etc/library")
    for tree in (RUNNING, OTHER):
        succeeds(SIGN_FILE, "sha256", "/etc/library.key", "/etc/library.pub", tree / LIBRARY)


def follows_the_key(command):
    install_headers()
    succeeds(TOOL, "bind")
    expect(signed(), "")
    for owner in ("first", "second"):
        make_key(owner)
        succeeds(TOOL, command)
        expect((signed(), signed(tree=OTHER)), (owner, owner))
    expect(copy("nvmet-rdma").read_bytes().count(b"~Module signature appended~"), 1)
    expect_bound(*NAMES)


def takes_the_kernels_digest():
    make_key("usual")
    for digest in ("sha256", "sha512"):
        install_headers(digest)
        succeeds(TOOL, "bind")
        expect(signed("sig_hashalgo"), digest)


def uses_the_sites_program():
    install_headers()
    make_key("locked", protection="-passout pass:secret")
    program("/etc/dkms/sign", f'echo >>/run/asked; KBUILD_SIGN_PIN=secret exec {SIGN_FILE} "$@"')
    write(SETTINGS, "sign_file=/etc/dkms/sign\n")
    succeeds(TOOL, "bind", "nvmet-rdma")
    expect(signed(), "locked")
    # It may ask for the passphrase, so once for each copy is enough.
    succeeds(TOOL, "refresh")
    expect(Path("/run/asked").read_text(), "\n\n")


def reads_settings(text):
    install_headers()
    make_key("usual")
    for tree in (RUNNING, OTHER):
        make_key(tree.name, f"/etc/my keys/{tree.name}")
    write("/etc/dkms/framework.conf", "mok_signing_key=/nowhere\n")
    write(SETTINGS, text)
    output = succeeds(TOOL, "bind", "nvmet-rdma")
    assert output.startswith("CONSUMER"), output
    expect((signed(), signed(tree=OTHER)), (RUNNING.name, OTHER.name))


def outlasts_a_signer(script):
    install_headers()
    make_key("first")
    succeeds(TOOL, "bind", "nvmet-rdma")
    make_key("second")
    write(SETTINGS, f"sign_file={program('/etc/dkms/sign', script)}\n")
    refuses("cannot sign", "bind", "nvme-rdma")
    says("cannot sign", "refresh")
    succeeds(TOOL, "unbind", "rpcrdma")
    expect_bound("nvmet-rdma")
    expect(signed(), "first")


def records_no_refused_bind():
    enforce("enrolled")
    refuses("only signed modules", "bind", "nvmet-rdma")
    succeeds(TOOL, "unbind", "rpcrdma")


def waits_for_a_new_key_to_be_enrolled():
    install_headers()
    enforce("enrolled")
    make_key("enrolled")
    succeeds(TOOL, "bind", "nvmet-rdma")
    make_key("unknown")
    refuses(f"{USUAL}.pub", "bind", "nvme-rdma")
    says(f"{USUAL}.pub", "refresh")
    expect_bound("nvmet-rdma")
    expect(signed(), "enrolled")


def lets_go_once_signatures_are_wanted(owner, reason):
    install_headers()
    if owner:
        make_key(owner)
    succeeds(TOOL, "bind")
    enforce("enrolled")
    says(reason, "refresh")
    expect_bound()


def lets_go_of_an_unsigned_library():
    install_headers()
    make_key("enrolled")
    succeeds(TOOL, "bind")
    write("/sys/module/module/parameters/sig_enforce", "Y\n")
    says(RUNNING / LIBRARY, "refresh")
    expect_bound()


def checks():
    for command in ("bind", "refresh"):
        scenario(f"{command} follows a key that appears or changes", follows_the_key, command)
    scenario("the digest is the kernel's", takes_the_kernels_digest)
    scenario("sign_file unlocks a key with a passphrase", uses_the_sites_program)
    plain = 'mok_signing_key="/etc/my keys/$kernelver.key"\n\n# Ours.\n'
    plain += 'mok_certificate="/etc/my keys/$kernelver.pub"\n'
    for what, text in [
        ("with a key for each kernel", plain),
        ("with CRLF", plain.replace("\n", "\r\n")),
        ("with single quotes and no last newline", plain.replace('"', "'").strip()),
        ("that print, and leave sign_file empty", f'echo hello\n{plain}sign_file=""\n'),
    ]:
        scenario(f"DKMS's settings {what}", reads_settings, text)
    for what, script in (("fails", "exit 1"), ("does nothing", "exit 0")):
        scenario(f"a sign_file that {what} costs no binding", outlasts_a_signer, script)
    scenario("a bind that lockdown refuses changes nothing", records_no_refused_bind)
    scenario("a key that is not enrolled is not used", waits_for_a_new_key_to_be_enrolled)
    for what, *case in (("no", None, "only signed"), ("an unknown", "unknown", "does not trust")):
        title = f"under lockdown, refresh drops copies with {what} key"
        scenario(title, lets_go_once_signatures_are_wanted, *case)
    scenario("or with an unsigned library", lets_go_of_an_unsigned_library)
