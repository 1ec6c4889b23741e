# SPDX-License-Identifier: GPL-2.0
"""Signs a bound copy with the key that DKMS signs the library with."""

import subprocess
from pathlib import Path

from . import AdminError

# DKMS's settings are shell.
_KEY_AND_CERTIFICATE = """
    mok_signing_key=/var/lib/dkms/mok.key mok_certificate=/var/lib/dkms/mok.pub kernelver=$1
    for file in /etc/dkms/framework.conf /etc/dkms/framework.conf.d/*.conf; do
        [ ! -r "$file" ] || . "$file" >/dev/null
    done
    printf '%s\\n' "$mok_signing_key" "$mok_certificate"
"""


def _is_enforced() -> bool:
    enforce = Path("/sys/module/module/parameters/sig_enforce")
    lockdown = Path("/sys/kernel/security/lockdown")
    return (enforce.exists() and enforce.read_text().strip() == "Y") or (
        lockdown.exists() and "[none]" not in lockdown.read_text()
    )


def sign(module: Path, tree: Path) -> None:
    """Without a key the module stays unsigned, unless the running kernel would refuse that."""
    tool = tree / "build/scripts/sign-file"
    settings = ["bash", "-c", _KEY_AND_CERTIFICATE, "-", tree.name]
    key, certificate = subprocess.check_output(settings, text=True).splitlines()
    if tool.exists() and Path(certificate).exists():
        if subprocess.call([tool, "sha256", key, certificate, module]) != 0:
            raise AdminError(f"cannot sign with {key}")
    elif _is_enforced():
        raise AdminError(f"this kernel loads only signed modules; that needs {tool} and {key}")
