# SPDX-License-Identifier: GPL-2.0
"""Rounds of every kind of trouble, in a seeded order, until the time is up."""

import random
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from lib.frwr.device import Session

from ..guest import DEBUG, shell
from . import sample_target, scripted, troubles
from .sites import LOCAL, ON_THE_WIRE
from .stage import WITH_LIBRARY, Scene, Stage
from .troubles import Trouble

_COPIES: list[Callable[[Session], None]] = [scripted.download, scripted.upload]


def _with_the_scripted_peer(chance: random.Random) -> Trouble:
    def misbehave_and_inject_faults(_: Stage, scene: Scene) -> int:
        scripted.start()
        for what in chance.sample(sorted(scripted.MISBEHAVIOUR), 4):
            scripted.withstands(chance.choice([scripted.STRICT, scene.site.address]), what)
        with scripted.connected() as session:
            for fault in ["post", "execution", "mr-mapping"] + ["kmalloc"] * DEBUG:
                step = partial(chance.choice(_COPIES), session)
                scripted.with_fault(fault, chance.randrange(20), step)
                step()
        scripted.holds_nothing()
        scripted.stop()
        return 0

    return misbehave_and_inject_faults


def _with_the_sample_target(chance: random.Random) -> Trouble:
    def serve_from_safe_rust(_: Stage, scene: Scene) -> int:
        return sample_target.serve_and_cut(scene.site, chance)

    return serve_from_safe_rust


def main(seconds: int, seed: int) -> None:
    chance = random.Random(seed)
    stage = Stage(LOCAL + ON_THE_WIRE)
    if DEBUG:
        shell("allow_allocation_faults")
    rounds = [(s, trouble) for s in stage.scenes for trouble in troubles.for_site(s.site)]
    # A round on the wire takes several times as long.
    rounds += [(s, trouble) for s, trouble in rounds if not s.site.peer] * (1 if DEBUG else 6)
    if WITH_LIBRARY:
        own = [_with_the_scripted_peer(chance), _with_the_sample_target(chance)]
        rounds += [(s, trouble) for s in stage.scenes for trouble in own if not s.site.peer]

    start, cuts = time.monotonic(), 0
    done = Counter[str]()
    deck: list[tuple[Scene, Trouble]] = []
    while (elapsed := int(time.monotonic() - start)) < seconds:
        deck = deck or chance.sample(rounds, len(rounds))
        scene, trouble = deck.pop()
        if DEBUG and trouble in troubles.CLOSE_A_PORT and elapsed < seconds * 3 // 4:
            continue
        what = troubles.title(trouble)
        print(f"{elapsed:4} of {seconds} s, {cuts} disconnects; {scene.site.name}: {what}")
        cuts += stage.round(scene, trouble)
        done[what] += 1
    stage.unload()
    checks = sum(scene.checks() for scene in stage.scenes)
    print(", ".join(f"{what}: {count}" for what, count in sorted(done.items())))
    print(f"{done.total()} rounds, {cuts} forced disconnects, {checks} reads checked, none wrong")
